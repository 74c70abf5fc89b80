import os
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space

from demur import InputError
from demur.imaging.reader import read_image
from demur.imaging.ultrasound.video import read_video
from demur.schemas.preprocessing import ClipPreprocessing
from tests.programs import run_program
from tests.samples import (
    encode_image,
    encode_jpeg,
    encode_unmarked_jpeg,
    encode_video,
    make_cine,
    make_cine_frames,
    make_sequence_item,
)

FRAMES = make_cine_frames()
RGB = np.stack([FRAMES] * 3, axis=-1)


def read(data):
    return read_image(data, ClipPreprocessing(frames=16, size=64))


def assert_matches_reference_cine(data, tolerance):
    clip = read(data)
    assert clip.period_ms == pytest.approx(800, rel=0.05)
    assert abs(clip.pixels.astype(int) - read(make_cine(FRAMES)).pixels).mean() < tolerance


def make_palette_cine():
    ramp = (np.arange(256, dtype="<u2")[::-1] * 257).tobytes()
    tags = {}
    for colour in ("Red", "Green", "Blue"):
        tags |= {
            f"{colour}PaletteColorLookupTableDescriptor": [256, 0, 16],
            f"{colour}PaletteColorLookupTableData": ramp,
        }
    return make_cine(255 - FRAMES, syntax=uid.ImplicitVRLittleEndian, PhotometricInterpretation="PALETTE COLOR", **tags)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_cine(RGB),
        lambda: make_cine(convert_color_space(RGB, "RGB", "YBR_FULL"), PhotometricInterpretation="YBR_FULL"),
        lambda: make_cine(
            RGB, syntax=uid.JPEGBaseline8Bit, encode=encode_jpeg, PhotometricInterpretation="YBR_FULL_422"
        ),
        lambda: make_cine(RGB, syntax=uid.JPEGBaseline8Bit, encode=encode_unmarked_jpeg),
        lambda: make_cine(convert_color_space(RGB, "RGB", "YBR_FULL")),
        make_palette_cine,
        lambda: make_cine(FRAMES, FrameTime=None, CineRate=25),
        lambda: make_cine(FRAMES, FrameTime=None, FrameTimeVector=[0] + [40] * 44),
    ],
    ids=["RGB", "YBR", "JPEG", "YBR JPEG tagged RGB", "YBR tagged RGB", "palette", "CineRate", "FrameTimeVector"],
)
def test_every_dicom_form_gives_the_same_clip(build):
    assert_matches_reference_cine(build(), 2)


CONTAINERS = [("mp4", "mp4v"), ("mov", "mp4v"), ("avi", "MJPG"), ("mkv", "FFV1")]


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_every_video_gives_the_same_clip(tmp_path, suffix, codec):
    assert_matches_reference_cine(encode_video(FRAMES, tmp_path / f"clip.{suffix}", codec), 8)


def test_a_gif_of_several_frames_is_a_video():
    first, *rest = map(Image.fromarray, FRAMES)
    data = encode_image(first, "GIF", save_all=True, append_images=rest, duration=40)
    assert_matches_reference_cine(data, 2)
    with pytest.raises(InputError, match="incomplete"):
        read(data[: len(data) * 2 // 3])


def make_region(left, top, right, bottom, kind=1, **tags):
    edges = zip(("MinX0", "MinY0", "MaxX1", "MaxY1"), (left, top, right, bottom), strict=True)
    return make_sequence_item(
        RegionSpatialFormat=1,
        RegionDataType=kind,
        **{f"RegionLocation{edge}": position for edge, position in edges},
        **tags,
    )


@pytest.mark.parametrize(
    "tags",
    [
        {"PixelAspectRatio": [1, 2]},
        {"PixelSpacing": [0.3, 0.6]},
        {"SequenceOfUltrasoundRegions": [make_region(0, 0, 279, 399, PhysicalDeltaX=0.06, PhysicalDeltaY=0.03)]},
    ],
    ids=["ratio", "spacing", "region"],
)
def test_pixels_are_made_square_from_any_aspect_ratio_tag(tags):
    assert_matches_reference_cine(make_cine(FRAMES.repeat(2, axis=1), **tags), 2)


SECTOR = FRAMES[:, 14:174, 60:220]


@pytest.mark.parametrize(
    "screen",
    [
        lambda: np.tile(FRAMES, (1, 2, 2)),
        lambda: np.tile(FRAMES, (1, 1, 2)),
        lambda: np.tile(FRAMES, (1, 2, 1)),
        lambda: np.tile(SECTOR, (1, 1, 3)),
        lambda: np.maximum(*(np.pad(SECTOR, ((0, 0), (9, 9), sides)) for sides in ((0, 130), (130, 0)))),
        lambda: np.tile(FRAMES, (1, 1, 2))[:, ::-1],
    ],
    ids=["quad", "beside", "above", "three", "touching", "upside down"],
)
def test_a_split_screen_is_left_out_without_tags(screen):
    assert read(make_cine(screen())).reason == "split_screen"


def test_two_regions_are_a_split_screen_unless_one_is_a_colour_box_or_an_inset():
    def read_with_regions(*regions):
        return read(make_cine(FRAMES, SequenceOfUltrasoundRegions=list(regions)))

    assert read_with_regions(make_region(0, 0, 139, 199), make_region(140, 0, 279, 199)).reason == "split_screen"
    for second in (make_region(90, 40, 200, 180, kind=2), make_region(245, 0, 279, 30)):
        assert read_with_regions(make_region(40, 0, 240, 199), second).pixels.shape == (16, 64, 64)


def test_one_real_sector_is_never_split_and_two_always_are(real_data):
    for path in sorted(real_data.glob("echo/*.mp4")):
        source = read_video(path.read_bytes())
        frames = source.stack_frames(source.find_nearest_frames(np.arange(0, 1200, 80.0)))[:, ::2, ::2, 1]
        for screen, reason in ((frames, None), (frames[:, ::-1], None), (np.tile(frames, (1, 1, 2)), "split_screen")):
            assert getattr(read(make_cine(screen, FrameTime=80, HeartRate=70)), "reason", None) == reason, path.name


def test_importing_demur_and_reading_a_video_change_no_global_state(tmp_path):
    encode_video(FRAMES, tmp_path / "clip.mp4")
    script = """
import os, sys, warnings, cv2, pydicom
def state():
    silenced = [entry for entry in warnings.filters if "pydicom" in repr(entry)]
    options = {name: value for name, value in os.environ.items() if "OPENCV" in name}
    return silenced, pydicom.config.logger.disabled, cv2.utils.logging.getLogLevel(), options
before = state()
from demur.imaging.ultrasound.video import read_video
read_video(open(sys.argv[1], "rb").read())
assert state() == before
"""
    run_program(sys.executable, "-c", script, tmp_path / "clip.mp4")


def test_a_video_inside_dicom_is_read(tmp_path):
    stream = encode_video(FRAMES, tmp_path / "clip.mp4")
    assert_matches_reference_cine(
        make_cine(RGB[:1], syntax=uid.MPEG4HP41, encode=lambda _: stream, NumberOfFrames=45), 8
    )


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_a_truncated_video_is_rejected_as_incomplete(tmp_path, suffix, codec):
    data = encode_video(FRAMES, tmp_path / f"clip.{suffix}", codec)
    with pytest.raises(InputError) as raised:
        read(data[: len(data) * 2 // 3])
    assert raised.value.code == "incomplete_file"


def test_a_playlist_inside_dicom_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENCV_FFMPEG_CAPTURE_OPTIONS", "protocol_whitelist;file")  # a host's own choice
    encode_video(FRAMES, tmp_path / "other.mp4")
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    with pytest.raises(InputError, match="damaged"):
        read(make_cine(RGB[:1], syntax=uid.MPEG4HP41, encode=lambda _: playlist, NumberOfFrames=45))
    assert os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] == "protocol_whitelist;file"


def test_text_and_ecg_do_not_reach_the_network():
    bare = np.zeros_like(FRAMES)
    bare[:, 14:174, 60:220] = FRAMES[:, 14:174, 60:220]
    assert FRAMES.sum() > bare.sum()
    np.testing.assert_array_equal(read(make_cine(FRAMES)).pixels, read(make_cine(bare)).pixels)


@pytest.mark.parametrize("heart_rate", [45, 60, 80, 110, 150])
def test_the_period_is_found_from_the_pixels(heart_rate):
    assert read(make_cine(make_cine_frames(heart_rate, 70), HeartRate=0)).period_ms == pytest.approx(
        60_000 / heart_rate, rel=0.1
    )


def test_breathing_does_not_double_the_period_in_any_clip_of_one_real_exam(real_data):
    periods = [read(path.read_bytes()).period_ms for path in real_data.glob("echo/cardiac-tamponade_*.mp4")]
    assert len(periods) == 6
    assert max(periods) < 1.25 * min(periods)


def test_the_period_of_a_real_clip_matches_the_rate_on_its_screen(real_data):
    clip = read((real_data / "echo/rv-dilation_psax-d-sign.mp4").read_bytes())
    assert clip.period_ms == pytest.approx(60_000 / 121, rel=0.05)


def test_tags_give_the_period_before_the_pixels_do():
    assert read(make_cine(FRAMES, HeartRate=60)).period_ms == 1000
    assert read(make_cine(FRAMES, HeartRate=60, RWaveTimeVector=[10.0, 910.0])).period_ms == 900


@pytest.mark.parametrize("tint", [(0.7, 0.8, 1.0), (1.0, 0.8, 0.5)], ids=["blue", "sepia"])
def test_tinted_b_mode_is_used_and_colour_flow_is_not(tint):
    tinted = (RGB * tint).astype(np.uint8)
    assert read(make_cine(tinted, UltrasoundColorDataPresent=1)).pixels.shape == (16, 64, 64)
    for index, frame in enumerate(tinted):
        cv2.circle(frame, (130 + index % 9, 100), 9, (220, 30, 20), -1)
    assert read(make_cine(tinted)).reason == "colour_doppler"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: make_cine(FRAMES[:1]), "still"),
        (lambda: make_cine(FRAMES[:5]), "too_short"),
        (lambda: make_cine(FRAMES[:10], HeartRate=50), "too_short"),
        (lambda: make_cine(FRAMES[[0] * 30]), "no_motion"),
        (
            lambda: make_cine(
                FRAMES,
                SequenceOfUltrasoundRegions=[
                    make_sequence_item(RegionSpatialFormat=1),
                    make_sequence_item(RegionSpatialFormat=3),
                ],
            ),
            "spectral_doppler",
        ),
        (lambda: make_cine(FRAMES, SequenceOfUltrasoundRegions=[make_sequence_item(RegionSpatialFormat=2)]), "m_mode"),
    ],
)
def test_what_is_not_a_b_mode_heartbeat_is_left_out_with_its_reason(build, reason):
    assert read(build()).reason == reason


def make_trace_frames(mode, scrolls):
    """Return a frozen sector above a trace that advances three columns a frame."""
    rng = np.random.default_rng(0)
    depth = np.arange(110)[:, None]
    time = np.arange(600)
    beat = np.sin(time / 60 * 2 * np.pi)
    walls = 110 + 80 * np.sin((depth + 8 * beat) / 6)
    spectrum = 220 * (abs(depth - 30 - 35 * beat) < 35 * beat) + 10
    strip = ((walls if mode == "m_mode" else spectrum) * rng.uniform(0.5, 1, (110, 600))).astype(np.uint8)
    screens = np.zeros_like(FRAMES)
    screens[:, :80, 100:180] = FRAMES[0, 14:174:2, 60:220:2]
    for index, screen in enumerate(screens):
        swept = np.hstack([strip[:, 275 : 275 + 3 * index], strip[:, 3 * index : 260]])
        screen[85:195, 10:270] = strip[:, 3 * index : 3 * index + 260] if scrolls else swept
    return screens


@pytest.mark.parametrize("scrolls", [False, True], ids=["sweeping", "scrolling"])
@pytest.mark.parametrize("mode", ["m_mode", "spectral_doppler"])
def test_a_trace_in_a_video_without_tags_is_left_out(tmp_path, mode, scrolls):
    assert read(encode_video(make_trace_frames(mode, scrolls), tmp_path / "clip.mp4")).reason == mode
