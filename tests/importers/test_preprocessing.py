"""Compares the preprocessing of imported networks with the library or recipe that it reproduces."""

import io

import cv2
import numpy as np
import pytest
import torchxrayvision as xrv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from demur.imaging.reader import read_image
from demur.imaging.ultrasound.published import preprocess_published_clip
from demur.schemas.preprocessing import ClipPreprocessing, RadiographPreprocessing
from demur.schemas.results import ClipExclusionReason
from demur_training.importers import echonet_as, panecho
from tests.samples import (
    encode_image,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    read_public_file,
)

XRV = RadiographPreprocessing(method="torchxrayvision", size=224)


def preprocess_with_torchxrayvision(data, directory, size=224):
    (directory / "file").write_bytes(data)
    return xrv.datasets.XRayResizer(size)(xrv.datasets.XRayCenterCrop()(xrv.utils.load_image(str(directory / "file"))))


@pytest.mark.filterwarnings("ignore:Converting MONOCHROME1")
@pytest.mark.parametrize(
    "make",
    [
        lambda: encode_image(load_chest_pixels()),
        lambda: encode_image(load_chest_pixels()[:333].T, "JPEG"),
        lambda: encode_image(load_chest_pixels()[::3, ::3] // 4 + 150),
        lambda: encode_image(np.stack([load_chest_pixels(), load_chest_pixels() // 2, load_chest_pixels()], axis=-1)),
        lambda: make_dicom(load_chest_pixels() * np.uint16(13), BitsStored=12, WindowCenter=900, WindowWidth=700),
        lambda: make_dicom(load_chest_pixels() * np.int16(7), BitsStored=12, RescaleSlope=2, RescaleIntercept=-100),
        lambda: read_public_file("RG1_UNCI.dcm"),
        lambda: read_public_file("RG1_J2KI.dcm"),
    ],
    ids=["png", "wide jpeg", "small and pale", "colour", "windowed", "signed", "monochrome1", "jpeg 2000"],
)
def test_torchxrayvision_preprocessing_matches_the_package(make, tmp_path):
    data = make()
    actual = (read_image(data, XRV).pixels / 127.5 - 1) * 1024
    np.testing.assert_allclose(actual, preprocess_with_torchxrayvision(data, tmp_path)[0], atol=0.02)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"method": "squeeze"}, [transforms.Resize((64, 64))]),
        ({"method": "crop"}, [transforms.Resize(64), transforms.CenterCrop(64)]),
        ({"method": "crop", "resize": 73}, [transforms.Resize(73), transforms.CenterCrop(64)]),
        ({"method": "squeeze", "resize": 80}, [transforms.Resize((80, 80)), transforms.CenterCrop(64)]),
    ],
)
@pytest.mark.parametrize(
    "make_radiograph", [lambda: load_chest_pixels()[:, :377], lambda: load_chest_pixels()[:301]], ids=["tall", "wide"]
)
def test_squeeze_and_crop_match_torchvision_transforms(options, steps, make_radiograph):
    preparation = RadiographPreprocessing(size=64, **options)
    data = encode_image(make_radiograph())
    actual = read_image(data, preparation).pixels
    assert abs(actual - np.asarray(transforms.Compose(steps)(Image.open(io.BytesIO(data))))).max() < 1.01
    np.testing.assert_allclose(read_image(make_dicom(make_radiograph()), preparation).pixels, actual, atol=1e-3)


def test_high_bit_depth_radiograph_is_scaled_like_an_8_bit_export():
    preparation = RadiographPreprocessing(method="squeeze", size=64)
    radiograph = cv2.normalize(load_chest_pixels(), None, 0, 255, 32)
    inverted = make_dicom(3000 - radiograph * np.uint16(9), PhotometricInterpretation="MONOCHROME1")
    np.testing.assert_allclose(
        *(read_image(data, preparation).pixels for data in (inverted, encode_image(radiograph))), atol=0.1
    )


@pytest.mark.parametrize("method", ["torchxrayvision", "crop"])
@pytest.mark.parametrize(
    ("shift", "tags"),
    [(0, {"PresentationLUTShape": "INVERSE"}), (0, {"WindowCenter": 9000, "WindowWidth": 50}), (4, {"HighBit": 15})],
)
def test_incorrect_pixel_tags_are_corrected_for_imported_networks(method, shift, tags):
    preparation = RadiographPreprocessing(method=method, size=64)
    radiograph = load_chest_pixels() * np.uint16(16)
    actual = read_image(make_dicom(radiograph << shift, BitsStored=12, **tags), preparation).pixels
    np.testing.assert_allclose(actual, read_image(make_dicom(radiograph, BitsStored=12), preparation).pixels, atol=0.1)


def get_frame_indices(count, shape):
    """Return the source frame indices of each network input, using a clip whose blue channel holds the index."""
    frames = np.zeros((count, 6, 8, 3), np.uint8)
    frames[..., 2] = np.arange(count)[:, None, None]
    pixels = preprocess_published_clip(count, lambda indices: frames[indices], np.ones((3, 4), bool), shape)
    assert pixels is None or (pixels.shape[1:] == shape.input_shape and not pixels[:, 1:].any())
    return None if pixels is None else pixels[:, 0, ..., 0, 0].tolist()


def test_panecho_uses_four_windows_and_pads_short_clips_with_the_last_frame():
    assert get_frame_indices(46, panecho.PREPROCESSING) == [list(range(start, start + 16)) for start in (0, 10, 20, 30)]
    assert get_frame_indices(12, panecho.PREPROCESSING) == [[*range(12), 11, 11, 11, 11]]


def test_echonet_as_takes_every_second_of_the_first_32_frames():
    assert (
        get_frame_indices(90, echonet_as.PREPROCESSING)
        == get_frame_indices(32, echonet_as.PREPROCESSING)
        == [list(range(0, 32, 2))]
    )
    assert (
        read_image(make_cine(make_cine_frames(frames=31)), echonet_as.PREPROCESSING).reason
        == ClipExclusionReason.TOO_SHORT
    )


@given(st.integers(2, 200), st.integers(1, 20), st.integers(1, 4), st.sampled_from(["crop", "squeeze"]))
def test_windows_span_the_whole_clip(count, frames, step, method):
    windows = get_frame_indices(count, ClipPreprocessing(method=method, size=4, frames=frames, step=step))
    if count < frames * step:
        assert windows is None
    else:
        assert (windows[0][0], windows[-1][-1]) == (0, count - 1)
        assert (np.diff(windows) == step).all()
    stills = get_frame_indices(count, ClipPreprocessing(method=method, size=4, frames=frames + 1, by_frame=True))
    assert (len(stills), stills[0], stills[-1]) == (frames + 1, 0, count - 1)


def test_high_frame_rate_video_keeps_every_frame(tmp_path):
    """Demur's native preprocessing skips frames less than 15 ms apart; an imported network's must not."""
    frames = make_cine_frames(frames=70)
    from_video = read_image(encode_video(frames, tmp_path / "a.avi", "FFV1", rate=100), echonet_as.PREPROCESSING).pixels
    from_dicom = read_image(make_cine(frames, FrameTime=10), echonet_as.PREPROCESSING).pixels
    assert abs(from_video.astype(int) - from_dicom).mean() < 0.5


@pytest.mark.parametrize("shape", [panecho.PREPROCESSING, echonet_as.PREPROCESSING], ids=["panecho", "echonet-as"])
def test_text_outside_the_sector_is_masked(shape):
    frames = make_cine_frames().copy()
    rows, columns = frames.shape[1:]
    frames[:, rows // 10 : rows // 7, columns // 7 : columns // 4] = 255
    marked, clean = (
        read_image(make_cine(clip_frames), shape).pixels.astype(int) for clip_frames in (frames, make_cine_frames())
    )
    assert clean.mean() > 5
    assert abs(marked - clean).mean() < 0.05
