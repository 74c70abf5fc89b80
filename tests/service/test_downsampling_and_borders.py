"""Downsampling and cropping give the same pixels for any encoding and any border."""

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from demur import InputError
from demur.imaging.codecs import Jpeg2000Frame
from demur.imaging.dicom.display import BitDepth
from demur.imaging.radiograph.downsampling import downsample
from demur.imaging.reader import read_image
from demur.schemas.preprocessing import RadiographPreprocessing
from tests.samples import encode_image, encode_jpeg_2000, load_chest_pixels, make_dicom

GREY = load_chest_pixels()
TWELVE_BITS = GREY.astype(np.uint16) * 16
FULL_SIZE = RadiographPreprocessing(size=320)
DOWNSAMPLED_TWICE = RadiographPreprocessing(size=80)


def preprocess(data, config=FULL_SIZE):
    return read_image(data, config).preprocessed[config]


def compute_difference(first, second):
    return abs(first.pixels.astype(float) - second.pixels)


@given(
    st.tuples(st.integers(16, 600), st.integers(16, 70)),
    st.sampled_from([8, 10, 12, 15, 16]),
    st.booleans(),
    st.integers(1, 3),
    st.booleans(),
)
def test_downsampling_matches_openjpeg_at_that_resolution(shape, bits, signed, level_count, extremes):
    depth = BitDepth(bits, signed)
    rng = np.random.default_rng(shape)
    ends = (depth.min_value, depth.max_value)
    values = rng.choice(ends, shape) if extremes else rng.integers(*ends, shape, endpoint=True)
    values = values.astype(f"{'i' if signed else 'u'}{1 + (bits > 8)}")
    stream = Jpeg2000Frame.from_bytes(encode_jpeg_2000(values, bitspersample=bits, resolutions=4))
    if level_count <= stream.levels:  # the encoder gives a small image fewer
        np.testing.assert_array_equal(downsample(values, level_count, depth), stream.decode_reduced(level_count))


def test_downsampling_has_the_impulse_response_of_the_5_3_filter():
    impulse = np.zeros((2, 9), np.int16)
    impulse[:, 4] = 800
    assert downsample(impulse, 1, BitDepth(12, signed=True)).tolist() == [[0, -100, 600, -100, 0]]


REDUCED = {
    "12 bits": lambda frame: encode_jpeg_2000(frame, bitspersample=12),
    "12 bits in a stream of 16": encode_jpeg_2000,
    "in a JP2 box": lambda frame: encode_jpeg_2000(frame, codecformat="jp2"),
    "HTJ2K": lambda frame: imagecodecs.htj2k_encode(frame, reversible=True),
}
FULLY_DECODED = {
    "one level": lambda frame: encode_jpeg_2000(frame, resolutions=2),
    "no level": lambda frame: encode_jpeg_2000(frame, resolutions=1),
    "tiled": lambda frame: imagecodecs.htj2k_encode(frame, reversible=True, tile=(128, 128)),
}


@pytest.mark.parametrize("encoding", REDUCED | FULLY_DECODED)
@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (TWELVE_BITS[:497, :469], {}),
        (TWELVE_BITS.astype(np.int16) - 2048, {}),
        (4095 - TWELVE_BITS[:, :465], {"PhotometricInterpretation": "MONOCHROME1"}),
    ],
    ids=["odd", "signed", "inverted"],
)
def test_lossless_jpeg_2000_gives_exactly_the_uncompressed_pixels(encoding, stored, tags, monkeypatch):
    data = make_dicom(stored, uid.JPEG2000Lossless, (REDUCED | FULLY_DECODED)[encoding], BitsStored=12, **tags)
    if encoding in REDUCED:
        monkeypatch.setattr(imagecodecs, "jpeg2k_decode", None)
    plain = make_dicom(stored, BitsStored=12, **tags)
    assert not compute_difference(preprocess(data, DOWNSAMPLED_TWICE), preprocess(plain, DOWNSAMPLED_TWICE)).any()


def test_8_bit_values_are_downsampled_like_the_same_values_in_12_bits():
    reference = preprocess(make_dicom(TWELVE_BITS, BitsStored=12), DOWNSAMPLED_TWICE)
    for data in (encode_image(GREY), make_dicom(GREY), make_dicom(GREY, uid.JPEG2000Lossless, encode_jpeg_2000)):
        assert compute_difference(preprocess(data, DOWNSAMPLED_TWICE), reference).mean() < 0.01


def test_lossy_jpeg_2000_is_decoded_in_full_even_under_the_lossless_syntax():
    stream = encode_jpeg_2000(TWELVE_BITS, level=50, reversible=False)
    lossy = make_dicom(TWELVE_BITS, uid.JPEG2000Lossless, lambda _: stream)
    plain = make_dicom(imagecodecs.jpeg2k_decode(stream))
    assert not compute_difference(preprocess(lossy, DOWNSAMPLED_TWICE), preprocess(plain, DOWNSAMPLED_TWICE)).any()


def test_a_jpeg_2000_stream_that_ends_early_gives_no_lower_resolution():
    with pytest.raises(InputError, match="cannot be read"):
        preprocess(
            make_dicom(TWELVE_BITS, uid.JPEG2000Lossless, lambda frame: encode_jpeg_2000(frame)[:3000]),
            DOWNSAMPLED_TWICE,
        )


WIDTHS = st.tuples(*[st.tuples(st.integers(0, 250), st.integers(0, 250))] * 2)


@settings(max_examples=25)
@given(WIDTHS, st.integers(0, 255))
def test_a_border_of_any_grey_and_width_is_cropped_exactly(widths, grey):
    bordered = np.pad(GREY, widths, constant_values=grey)
    actual = preprocess(encode_image(bordered, "BMP"))
    clean = preprocess(encode_image(GREY, "BMP"))
    assert not compute_difference(actual, clean).any()
    (above, _), (before, _) = widths
    expected_box = np.multiply(clean.box, GREY.shape[::-1] * 2) + (before, above) * 2
    np.testing.assert_allclose(np.multiply(actual.box, bordered.shape[::-1] * 2), expected_box)


@settings(max_examples=25)
@given(WIDTHS, st.sampled_from([0, 30_000, 65_535]))
def test_a_border_is_detected_despite_downsampling_ringing(widths, grey):
    bordered = np.pad(TWELVE_BITS, widths, constant_values=grey)
    actual = preprocess(make_dicom(bordered), DOWNSAMPLED_TWICE)
    clean = preprocess(make_dicom(TWELVE_BITS), DOWNSAMPLED_TWICE)
    (above, _), (before, _) = widths
    expected_box = np.multiply(clean.box, GREY.shape[::-1] * 2) + (before, above) * 2
    output_pixel_size = 8 if min(bordered.shape) >= 800 else 4
    np.testing.assert_allclose(
        np.multiply(actual.box, bordered.shape[::-1] * 2), expected_box, atol=2 * output_pixel_size
    )
    assert compute_difference(actual, clean).mean() < 6


def make_noisy_border():
    noise = np.random.default_rng(0).normal(60, 4, (700, 700)).round().astype(np.uint8)
    noise[100:600, 90:560] = GREY
    return encode_image(noise)


def make_border_with_letter():
    bordered = np.pad(GREY, 120)
    cv2.putText(bordered, "R", (30, 60), cv2.FONT_HERSHEY_SIMPLEX, 1, 255, 2)
    return encode_image(bordered)


def make_shuttered_dicom(**tags):
    """Return a radiograph inside collimation that is too uneven to be detected as a border."""
    surround = np.random.default_rng(0).integers(2000, 4096, (20, 20)).repeat(30, 0).repeat(30, 1).astype(np.uint16)
    surround[50:550, 60:530] = TWELVE_BITS
    return make_dicom(surround, BitsStored=12, **tags)


BORDER_CASES = {
    "noisy": make_noisy_border,
    "lettered": make_border_with_letter,
    "two greys": lambda: encode_image(np.pad(np.pad(GREY, ((0, 0), (70, 9))), 31, constant_values=200)),
    "rectangular shutter": lambda: make_shuttered_dicom(
        ShutterShape="RECTANGULAR",
        ShutterLeftVerticalEdge=61,
        ShutterRightVerticalEdge=530,
        ShutterUpperHorizontalEdge=51,
        ShutterLowerHorizontalEdge=550,
    ),
    "polygonal shutter": lambda: make_shuttered_dicom(
        ShutterShape="POLYGONAL", VerticesOfThePolygonalShutter=[51, 61, 51, 530, 550, 530, 550, 61]
    ),
    "a shutter that hides everything": lambda: make_dicom(
        TWELVE_BITS, ShutterShape="CIRCULAR", CenterOfCircularShutter=[0, 0], RadiusOfCircularShutter=0
    ),
}


@pytest.mark.parametrize("surround", BORDER_CASES)
def test_a_border_or_shutter_does_not_change_the_pixels(surround):
    assert compute_difference(preprocess(BORDER_CASES[surround]()), preprocess(encode_image(GREY))).max() <= 1


@pytest.mark.parametrize("config", [FULL_SIZE, DOWNSAMPLED_TWICE], ids=["whole", "halved"])
def test_corners_that_are_padded_or_shuttered_become_black(config):
    rows, columns = np.ogrid[1:501, 1:471]
    bright = np.where(np.hypot(rows - 250, columns - 235) > 290, 60_000, TWELVE_BITS).astype(np.uint16)
    padded = make_dicom(bright, uid.ImplicitVRLittleEndian, PixelPaddingValue=60_000)
    circle = make_dicom(
        bright, ShutterShape="CIRCULAR", CenterOfCircularShutter=[250, 235], RadiusOfCircularShutter=290
    )
    black = preprocess(make_dicom(np.where(bright == 60_000, 0, bright)), config)
    for data in (padded, circle):
        actual = preprocess(data, config)
        middle = slice(config.size // 5, -config.size // 5)
        assert compute_difference(actual, black)[[0, 0, -1, -1], [0, -1, 0, -1]].max() < 25
        # The mask extends slightly, to cover the ringing. The radiograph inside keeps its contrast.
        assert actual.pixels[middle, middle].std() == pytest.approx(black.pixels[middle, middle].std(), rel=0.1)


def test_a_small_radiograph_in_a_wide_border_is_downsampled_less():
    bordered = np.pad(GREY, 600)
    assert not compute_difference(preprocess(encode_image(bordered, "BMP")), preprocess(encode_image(GREY))).any()


def test_no_finding_is_cropped_from_a_real_radiograph(real_data):
    """The boxes that radiologists drew around findings stay inside the crop."""
    boxes = pd.read_csv(real_data / "nih" / "boxes.csv")
    for row in boxes.itertuples():
        left, top, right, bottom = preprocess(
            (real_data / "nih" / row.file).read_bytes(), RadiographPreprocessing(size=112)
        ).box
        cut = (left - row.x, top - row.y, row.x + row.width - right, row.y + row.height - bottom)
        assert max(cut) < 0.01, row.file
