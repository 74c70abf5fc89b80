"""`demur frames`: images of the echo network's input, for a visual check of a new scanner's clips."""

import math
import re
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console

from demur.bundles.loading import load_bundles
from demur.errors import DemurError, InputError
from demur.exporters.tables import escape_terminal_text
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import read_image
from demur.imaging.ultrasound.clip import Clip
from demur.imaging.ultrasound.published import to_grey_frames
from demur.inputs.archives import expand_archives
from demur.inputs.files import InputFile, iter_path_files
from demur.schemas.preprocessing import ClipPreprocessing, RadiographPreprocessing
from demur.settings import read_settings

_MAX_STEM_LENGTH = 80


def save_frames(
    paths: Annotated[list[Path], typer.Argument(help="Files, directories and zips.", exists=True)],
    output_directory: Annotated[Path, typer.Option("--out", help="A new directory for one PNG of each clip.")],
    models: Annotated[
        list[str] | None,
        typer.Option(help="The echo model whose input to show (DEMUR_MODELS).", show_default="the shipped"),
    ] = None,
    size: Annotated[
        int | None, typer.Option(help="A frame's side in pixels.", min=16, max=1024, show_default="the model's")
    ] = None,
) -> None:
    """Save the frames that the echo network is given, and say why a clip is left out."""
    preprocessing = _find_clip_preprocessing(read_settings(models=models).models)
    if size:
        preprocessing = preprocessing.model_copy(
            update={"size": size, "resize": preprocessing.resize and preprocessing.resize * size // preprocessing.size}
        )
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise DemurError(f"{output_directory} is not empty. Choose a new directory.")
    files = [file for path in paths for file in iter_path_files(path)]
    console = Console(soft_wrap=True)
    for number, file in enumerate(expand_archives(files), start=1):
        # The number keeps apart files of one name, as each study's directory has its own 1.dcm.
        stem = re.sub(r"[^\w-]+", "_", Path(file.name).stem, flags=re.ASCII)[:_MAX_STEM_LENGTH]
        console.print(
            escape_terminal_text(
                f"{file.name}: {_write_frames(file, preprocessing, output_directory / f'{number:03}-{stem}.png')}"
            )
        )
    if not output_directory.exists() or not any(output_directory.iterdir()):
        raise DemurError("No file is a clip that the echo network would be given.")


def _find_clip_preprocessing(models: list[str]) -> ClipPreprocessing:
    for bundle in load_bundles(models):
        if isinstance(preprocessing := bundle.card.network.preparation, ClipPreprocessing):
            return preprocessing
    raise DemurError(f"{', '.join(models)} holds no echo model.")


def _write_frames(file: InputFile, preprocessing: ClipPreprocessing, image_path: Path) -> str:
    """Write the preprocessed frames of `file` to `image_path`, and return a status line."""
    try:
        clip = read_image(file.read(), RadiographPreprocessing(size=preprocessing.size), preprocessing)
    except InputError as error:
        return f"skipped. {error.detail}"
    if isinstance(clip, Radiograph):
        return "skipped. It is not an echo clip."
    if not isinstance(clip, Clip):
        return f"left out, {clip.reason}"
    try:
        image_path.parent.mkdir(parents=True, exist_ok=True)
        image_path.write_bytes(cv2.imencode(".png", _build_mosaic(to_grey_frames(clip.pixels)))[1].data)
    except OSError as error:
        raise DemurError(f"{image_path} cannot be written: {error.strerror}.") from error
    heart_rate = f"{60_000 / clip.period_ms:.0f} beats a minute" if clip.period_ms else "no heart cycle found"
    return f"{image_path}, {heart_rate}"


def _build_mosaic(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Tile the frames into one image, in row-major order."""
    column_count = math.ceil(len(pixels) ** 0.5)
    padded = np.pad(pixels, ((0, -len(pixels) % column_count), (0, 0), (0, 0)))
    return np.block([list(padded[start : start + column_count]) for start in range(0, len(padded), column_count)])
