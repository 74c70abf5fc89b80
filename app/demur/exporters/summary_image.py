"""Renders a radiograph's summary: the impression, the image with its positives and ratio, and a key.

Only positives are drawn, because the heat map of a negative or an abstention would look like a lesion. The colour
mapping is the page's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from demur.exporters import codes
from demur.schemas.results import TRIAGE, CardiothoracicRatio, FlatVerdict, HeatMap, Point, Priority, Result
from demur.tasks.impression import describe_positive, to_sentence_case

Colour = tuple[int, int, int]
DisplayPixels = NDArray[np.uint8]

_WIDTH_PX = 1024
_MARGIN_PX = 20
_FONT_PX = 24
_LINE_PX = 34
_SWATCH_PX = 60
_STROKE_PX = 3
_MARKER_PX = 28
_MAX_ASPECT_RATIO = 3

# Red, green, blue and opacity, at equal steps of a heat map's scale.
_HEAT_RAMP = np.array(
    [(60, 60, 255, 0), (110, 50, 230, 0.3), (235, 30, 70, 0.42), (255, 140, 0, 0.52), (255, 250, 60, 0.62)]
)
_OPACITY_FACTOR = 0.6  # of the page's, because a capture's overlay cannot be switched off
_MIN_OUTLINE_LOG_ODDS = 4

_WHITE = (255, 255, 255)
_GREY = (170, 170, 170)
_PRIORITY_COLOURS = {Priority.URGENT: (255, 90, 90), Priority.HIGH: (255, 200, 0), Priority.ROUTINE: _WHITE}
# None of these is in `_HEAT_RAMP`. Outlines are also numbered, for a greyscale monitor.
_OUTLINE_COLOURS = ((0, 229, 255), (255, 110, 255), (90, 255, 120), (130, 190, 255), (200, 255, 230), (255, 200, 220))


@dataclass(frozen=True)
class _TextLine:
    text: str
    colour: Colour = _WHITE
    swatch: tuple[Colour, ...] | None = None  # a gradient through these colours, before the text


def render_summary(result: Result, file_index: int) -> DisplayPixels:
    """Return the RGB summary of the radiograph `result.files[file_index]`."""
    verdicts = result.get_image_verdicts(file_index)
    display_image = result.sources[file_index].display_image
    assert verdicts, "the file is not a radiograph that was read"
    assert display_image is not None, "the prediction was made without SummaryOptions"
    positives = [verdict for verdict in verdicts.iter_verdicts() if verdict.rules_in and verdict.finding != TRIAGE]
    positives.sort(key=lambda verdict: -(verdict.probability or 0))
    grey = _resize_image(display_image)
    heats = [_resize_heat_map(verdict.heat_map, grey.shape) if verdict.heat_map else None for verdict in positives]
    scale = next((verdict.heat_map.scale for verdict in positives if verdict.heat_map), None)
    pixels = np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.uint8)
    if scale:
        pixels = _apply_heat(pixels, np.maximum.reduce([heat for heat in heats if heat is not None]), scale)

    is_assessed = any(verdict.probability is not None for verdict in verdicts.iter_verdicts())
    key = [] if is_assessed else [_TextLine("This image was not assessed.", _PRIORITY_COLOURS[Priority.HIGH])]
    for number, (verdict, heat, colour) in enumerate(zip(positives, heats, cycle(_OUTLINE_COLOURS)), start=1):
        if verdict.heat_map and heat is not None:
            _draw_outline(pixels, heat, verdict.heat_map.peak, str(number), colour)
        key.append(_TextLine(_describe_outline(number, verdict, heat), colour, (colour, colour)))
    if ratio := verdicts.get_cardiothoracic_ratio():
        _draw_ratio(pixels, ratio)
        key.append(_TextLine(f"Cardiothoracic ratio {ratio.value:.2f}: heart over thorax", swatch=(_WHITE, _WHITE)))
    if scale:
        key.append(_describe_scale(scale))
    key.append(_TextLine("Only this image's positives are marked. An unmarked area may be abnormal too.", _GREY))
    key.append(_TextLine(f"Demur, {result.model.name}, version {result.model.version}.", _GREY))
    key.append(_TextLine(codes.RESEARCH_ONLY, _GREY))
    return np.concatenate([_render_text(_list_heading_lines(result)), pixels, _render_text(key)])


def _list_heading_lines(result: Result) -> list[_TextLine]:
    image_count = result.list_exclusion_reasons().count(None)
    scope = f" The impression covers the study's {image_count} frontal images." if image_count > 1 else ""
    priority = _TextLine(f"Priority: {result.priority}.{scope}", _PRIORITY_COLOURS[result.priority])
    return [_TextLine(result.impression), priority]


def _describe_outline(number: int, verdict: FlatVerdict, heat: NDArray[np.float32] | None) -> str:
    text = f"{number}  {to_sentence_case(describe_positive(verdict))}, probability {verdict.probability:.2f}"
    if heat is None:
        return f"{text} (no heat map)"
    return text if heat.max() >= _MIN_OUTLINE_LOG_ODDS else f"{text} (too weak to outline)"


def _describe_scale(scale: tuple[float, ...]) -> _TextLine:
    steps = ", ".join(f"{log_odds:g}" for log_odds in scale)
    text = f"Log odds {steps}. Outlines are at half the peak (+), not lesion borders."
    return _TextLine(text, swatch=tuple(map(tuple, _HEAT_RAMP[:, :3].astype(int).tolist())))


def _resize_image(grey: DisplayPixels) -> DisplayPixels:
    """Resize `grey` to the summary's width, in its own aspect ratio up to `_MAX_ASPECT_RATIO`."""
    aspect_ratio = np.clip(grey.shape[0] / grey.shape[1], 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    return np.asarray(cv2.resize(grey, (_WIDTH_PX, round(_WIDTH_PX * aspect_ratio)), interpolation=cv2.INTER_CUBIC))


def _resize_heat_map(heat_map: HeatMap, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return the log odds of `heat_map` at the image's `shape`."""
    return np.asarray(cv2.resize(np.array(heat_map.values, np.float32), (shape[1], shape[0])), np.float32)


def _interpolate_rows(rows: ArrayLike, positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return one row for each of `positions`, which run from 0 at the first of `rows` to 1 at the last."""
    columns = np.transpose(rows)
    return np.column_stack([np.interp(positions, np.linspace(0, 1, len(column)), column) for column in columns])


def _apply_heat(pixels: DisplayPixels, heat: NDArray[np.float32], scale: tuple[float, ...]) -> DisplayPixels:
    """Return the RGB `pixels`, tinted by the log odds `heat` on `scale`."""
    # A lookup table is several times faster than interpolating each pixel. Its steps are equal in log odds.
    low, *_, high = scale
    levels = cv2.convertScaleAbs((heat - low).clip(0), alpha=255 / (high - low))
    table = _interpolate_rows(_HEAT_RAMP, np.interp(np.linspace(low, high, 256), scale, np.linspace(0, 1, len(scale))))
    colours = cv2.applyColorMap(levels, table[:, None, :3].round().astype(np.uint8))
    opacity = cv2.LUT(levels, (_OPACITY_FACTOR * table[:, 3]).astype(np.float32))
    return np.asarray(cv2.blendLinear(pixels, colours, 1 - opacity, opacity), np.uint8)


def _to_pixel(point: Point, pixels: DisplayPixels) -> tuple[int, int]:
    return round(point[0] * pixels.shape[1]), round(point[1] * pixels.shape[0])


def _draw_outline(pixels: DisplayPixels, heat: NDArray[np.float32], peak: Point, label: str, colour: Colour) -> None:
    """Draw the contours of `heat` at half its maximum and a cross at `peak`, each with `label` above it.

    A contour at fixed log odds would enclose both lungs for a strong finding.
    """
    mask = (heat >= max(float(heat.max()) / 2, _MIN_OUTLINE_LOG_ODDS)).astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(pixels, contours, -1, colour, _STROKE_PX, cv2.LINE_AA)
    anchors = [tuple(contour[contour[:, 0, 1].argmin(), 0]) for contour in contours]
    x, y = _to_pixel(peak, pixels)
    cv2.drawMarker(pixels, (x, y), colour, cv2.MARKER_CROSS, _MARKER_PX, _STROKE_PX)
    anchors.append((x, y - _MARKER_PX // 2))
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    for x, y in anchors:
        position = (int(x), max(int(y), _LINE_PX))
        draw.text(position, label, colour, _load_font(), anchor="md", stroke_width=_STROKE_PX, stroke_fill="black")
    pixels[:] = np.asarray(image)


def _draw_ratio(pixels: DisplayPixels, ratio: CardiothoracicRatio) -> None:
    for line in (ratio.heart, ratio.thorax):
        start, end = (_to_pixel(point, pixels) for point in line)
        ticks = [((x, y - _MARKER_PX // 2), (x, y + _MARKER_PX // 2)) for x, y in (start, end)]
        # The black edge keeps a white line visible over the heart.
        for colour, thickness in (((0, 0, 0), 2 * _STROKE_PX), (_WHITE, _STROKE_PX - 1)):
            cv2.polylines(pixels, list(np.array([(start, end), *ticks], np.int32)), False, colour, thickness)


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(_FONT_PX)


def _render_text(lines: list[_TextLine]) -> DisplayPixels:
    """Return a black band with `lines`, wrapped to the summary's width."""
    rows = []
    for line in lines:
        left = _MARGIN_PX + (_SWATCH_PX + _MARGIN_PX // 2 if line.swatch else 0)
        for row_index, text in enumerate(_wrap_text(line.text, _WIDTH_PX - _MARGIN_PX - left)):
            image = Image.new("RGB", (_WIDTH_PX, _LINE_PX))
            ImageDraw.Draw(image).text((left, _LINE_PX // 2), text, line.colour, _load_font(), anchor="lm")
            row = np.array(image)
            if line.swatch and row_index == 0:
                top = (_LINE_PX - _FONT_PX // 2) // 2
                gradient = _interpolate_rows(line.swatch, np.linspace(0, 1, _SWATCH_PX))
                row[top:-top, _MARGIN_PX : _MARGIN_PX + _SWATCH_PX] = gradient
            rows.append(row)
    padding = np.zeros((_MARGIN_PX // 2, _WIDTH_PX, 3), np.uint8)
    return np.concatenate([padding, *rows, padding])


def _wrap_text(text: str, width_px: int) -> Iterator[str]:
    row = ""
    for word in text.split(" "):
        if row and _load_font().getlength(f"{row} {word}") > width_px:
            yield row
            row = word
        else:
            row = f"{row} {word}" if row else word
    yield row
