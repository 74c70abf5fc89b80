"""Every encoding of one image gives the network the same pixels."""

import io
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin
from pydicom import uid
from pydicom.pixels import convert_color_space

from demur import InputError, Predictor
from demur.imaging.codecs import make_frame_reader
from demur.imaging.dicom.dataset import parse_dicom
from demur.imaging.reader import read_image
from demur.schemas.preprocessing import ClipPreprocessing, RadiographPreprocessing
from tests.programs import run_program
from tests.samples import (
    JPEG_XL,
    encode_image,
    encode_jpeg,
    encode_jpeg_2000,
    encode_rle,
    encode_unmarked_jpeg,
    load_chest_pixels,
    make_dicom,
    make_sequence_item,
    read_public_file,
)

GREY = load_chest_pixels()
TWELVE_BITS = GREY.astype(np.uint16) * 16
RGB = np.dstack([GREY] * 3)
METHODS = ("demur-1", "demur-2")


def read(data, method="demur-2"):
    return read_image(data, RadiographPreprocessing(size=320, method=method), ClipPreprocessing(frames=4, size=32))


def encode_white_is_zero_tiff(**options):
    return imagecodecs.tiff_encode(65535 - GREY.astype(np.uint16) * 257, photometric="miniswhite", **options)


def encode_with_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(GREY), exif=exif)


def make_rle_dicom():
    dataset = pydicom.dcmread(io.BytesIO(make_dicom(TWELVE_BITS, BitsStored=12)))
    stream = io.BytesIO()
    dataset.compress(uid.RLELossless, encoding_plugin="pydicom")
    dataset.save_as(stream)
    return stream.getvalue()


def make_dicom_without_preamble():
    data = make_dicom(GREY, uid.ImplicitVRLittleEndian)
    return data[144 + int.from_bytes(data[140:144], "little") :]


def make_lut_sequence(values, bits):
    table = make_sequence_item(LUTDescriptor=[len(values), 0, bits])
    table.add_new("LUTData", "OW", np.asarray(values, "<u2").tobytes())
    return [table]


SHUFFLE = np.random.default_rng(0).permutation(256)
ENCODINGS = {
    "16-bit PNG that uses 12": lambda: encode_image(TWELVE_BITS),
    "16-bit TIFF": lambda: encode_image(GREY.astype(np.uint16) * 257, "TIFF"),
    "RGBA PNG": lambda: encode_image(Image.fromarray(GREY).convert("RGBA")),
    "palette PNG": lambda: encode_image(Image.fromarray(GREY).convert("P")),
    "JPEG": lambda: encode_image(GREY, "JPEG", quality=98),
    "EXIF rotation": encode_with_exif_rotation,
    "48-bit PNG that uses 12": lambda: imagecodecs.png_encode(np.dstack([TWELVE_BITS] * 3)),
    "48-bit TIFF that uses 12": lambda: imagecodecs.tiff_encode(np.dstack([TWELVE_BITS] * 3)),
    "16-bit PNG with alpha": lambda: imagecodecs.png_encode(np.dstack([TWELVE_BITS, TWELVE_BITS * 0 + 65535])),
    "16-bit TIFF with white as zero": encode_white_is_zero_tiff,
    "big-endian TIFF with white as zero": lambda: encode_white_is_zero_tiff(byteorder=">"),
    "8-bit TIFF with white as zero": lambda: imagecodecs.tiff_encode(255 - GREY, photometric="miniswhite"),
    "floating-point TIFF": lambda: encode_image(GREY.astype(np.float32) / 255, "TIFF"),
    "still GIF": lambda: encode_image(GREY, "GIF"),
    "implicit VR": lambda: make_dicom(TWELVE_BITS, uid.ImplicitVRLittleEndian, BitsStored=12),
    "big-endian": lambda: make_dicom(TWELVE_BITS, uid.ExplicitVRBigEndian, BitsStored=12),
    "deflate": lambda: make_dicom(TWELVE_BITS, uid.DeflatedExplicitVRLittleEndian, BitsStored=12),
    "no preamble": make_dicom_without_preamble,
    "RLE": make_rle_dicom,
    "baseline JPEG": lambda: make_dicom(GREY, uid.JPEGBaseline8Bit, encode_jpeg),
    "12-bit JPEG": lambda: make_dicom(
        TWELVE_BITS, uid.JPEGExtended12Bit, lambda f: imagecodecs.jpeg8_encode(f, 97, bitspersample=12), BitsStored=12
    ),
    "lossless JPEG": lambda: make_dicom(
        TWELVE_BITS,
        uid.JPEGLosslessSV1,
        lambda f: imagecodecs.jpeg8_encode(f, lossless=True, bitspersample=12),
        BitsStored=12,
    ),
    "JPEG-LS": lambda: make_dicom(TWELVE_BITS, uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "JPEG 2000": lambda: make_dicom(
        TWELVE_BITS,
        uid.JPEG2000Lossless,
        lambda f: imagecodecs.jpeg2k_encode(f, codecformat="j2k", bitspersample=12),
        BitsStored=12,
    ),
    "HTJ2K": lambda: make_dicom(TWELVE_BITS, uid.HTJ2KLossless, lambda f: imagecodecs.htj2k_encode(f, reversible=True)),
    "JPEG XL": lambda: make_dicom(TWELVE_BITS, JPEG_XL, lambda f: imagecodecs.jpegxl_encode(f, lossless=True)),
    "RGB secondary capture": lambda: make_dicom(
        np.dstack([GREY] * 3), Modality="OT", SOPClassUID=uid.SecondaryCaptureImageStorage
    ),
    "MONOCHROME1": lambda: make_dicom(255 - GREY, PhotometricInterpretation="MONOCHROME1"),
    "MONOCHROME1 and INVERSE": lambda: make_dicom(
        255 - GREY, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "signed": lambda: make_dicom(TWELVE_BITS.astype(np.int16) - 2048, BitsStored=12),
    "negative slope": lambda: make_dicom(
        4080 - TWELVE_BITS, RescaleSlope=-1, RescaleIntercept=4080, WindowCenter=2040, WindowWidth=4080
    ),
    "an overlay in the unused bits": lambda: make_dicom(
        TWELVE_BITS | (np.indices(GREY.shape)[0] % 2 << 15).astype(np.uint16), BitsStored=12
    ),
    "several windows": lambda: make_dicom(TWELVE_BITS + 1000, WindowCenter=[3040, 100], WindowWidth=[4080, 10]),
    "window of width 0": lambda: make_dicom(
        TWELVE_BITS, WindowCenter=0, WindowWidth=0, RescaleSlope="", VOILUTFunction=""
    ),
    "sigmoid window": lambda: make_dicom(
        (30_000 + 1000 * np.log((GREY + 0.5) / (255.5 - GREY))).round().astype(np.uint16),
        WindowCenter=30_000,
        WindowWidth=4000,
        VOILUTFunction="SIGMOID",
    ),
    "VOI LUT": lambda: make_dicom(
        SHUFFLE[GREY].astype(np.uint8), VOILUTSequence=make_lut_sequence(SHUFFLE.argsort(), 8)
    ),
    "empty LUT items": lambda: make_dicom(
        GREY, VOILUTSequence=[make_sequence_item()], ModalityLUTSequence=[make_sequence_item(LUTDescriptor=None)]
    ),
    "12 bits in the top of 16": lambda: make_dicom(TWELVE_BITS << 4, BitsStored=12, HighBit=15),
    "8 bits in the top of 16": lambda: make_dicom(TWELVE_BITS << 4, BitsStored=8, HighBit=15),
    "a wrong HighBit": lambda: make_dicom(TWELVE_BITS, BitsStored=12, HighBit=15),
    "BitsStored 12 for 16": lambda: make_dicom(GREY.astype(np.uint16) * 257, BitsStored=12),
    "BitsStored 10 for 12": lambda: make_dicom(TWELVE_BITS, BitsStored=10),
    "BitsStored 10 for 16": lambda: make_dicom(GREY.astype(np.uint16) * 251, BitsStored=10),
    "BitsStored 12 for 13, signed": lambda: make_dicom(TWELVE_BITS.astype(np.int16) * 2 - 4096, BitsStored=12),
    "a window below the data": lambda: make_dicom(TWELVE_BITS, WindowCenter=128, WindowWidth=256),
    "a window above the data": lambda: make_dicom(GREY, WindowCenter=2048, WindowWidth=2000),
    "a VOI LUT below the data": lambda: make_dicom(TWELVE_BITS + 999, VOILUTSequence=make_lut_sequence(range(256), 8)),
    "a wrong INVERSE": lambda: make_dicom(GREY, PresentationLUTShape="INVERSE"),
    "a right INVERSE alone": lambda: make_dicom(255 - GREY, PresentationLUTShape="INVERSE"),
    "MONOCHROME1 and a wrong IDENTITY": lambda: make_dicom(
        255 - GREY, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="IDENTITY"
    ),
    "48-bit RGB that uses 12": lambda: make_dicom(np.dstack([TWELVE_BITS] * 3)),
    "YCbCr tagged RGB": lambda: make_dicom(convert_color_space(RGB, "RGB", "YBR_FULL")),
    "RGB tagged YCbCr": lambda: make_dicom(RGB, PhotometricInterpretation="YBR_FULL"),
    "YCbCr JPEG tagged RGB": lambda: make_dicom(RGB, uid.JPEGBaseline8Bit, encode_unmarked_jpeg),
    "full-size YCbCr JPEG tagged RGB": lambda: make_dicom(
        RGB, uid.JPEGBaseline8Bit, lambda f: encode_unmarked_jpeg(f, "444")
    ),
    "trailing 0xFF": lambda: make_dicom(GREY) + b"\xff" * 64,
    "trailing text after compressed pixels": lambda: (
        make_dicom(GREY, uid.JPEG2000Lossless, encode_jpeg_2000) + b"--boundary--\r\n"
    ),
    "modality LUT": lambda: make_dicom(
        SHUFFLE[GREY].astype(np.uint8), ModalityLUTSequence=make_lut_sequence(SHUFFLE.argsort() * 200, 16)
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_pixels_of_the_reference_image(encoding):
    data = ENCODINGS[encoding]()
    plain = encode_image(GREY, "BMP")
    for method in METHODS:
        assert abs(read(data, method).pixels.astype(float) - read(plain, method).pixels).mean() < 1


def test_png_and_dicom_of_the_same_8_bit_values_give_the_same_pixels():
    assert (read(encode_image(GREY)).pixels == read(make_dicom(GREY)).pixels).all()


INEXACT = {"JPEG", "baseline JPEG", "12-bit JPEG", "YCbCr JPEG tagged RGB", "full-size YCbCr JPEG tagged RGB"}


@pytest.fixture(scope="module")
def f32_predictor():
    """A predictor in f32. In a faster precision, one grey level can move a probability by 0.01."""
    return Predictor(device="cpu", f32=True)


def assert_same_verdicts(predictor, file, reference):
    actual, expected = (predictor.predict(data).results[0].findings for data in (file, reference))
    for name, verdict in expected.items():
        assert actual[name].decision == verdict.decision
        assert actual[name].probability == pytest.approx(verdict.probability, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", [name for name in ENCODINGS if name not in INEXACT])
def test_every_lossless_encoding_gives_the_verdicts_of_the_reference_image(f32_predictor, encoding):
    assert_same_verdicts(f32_predictor, ENCODINGS[encoding](), encode_image(GREY))


def test_lossless_encodings_of_a_downsampled_radiograph_give_the_same_verdicts(f32_predictor):
    coarse = cv2.resize(GREY, (1641, 1763))
    large = coarse.astype(np.uint16) * 16
    for other in (
        encode_image(coarse, "BMP"),
        make_dicom(coarse, uid.JPEG2000Lossless, encode_jpeg_2000),
        make_dicom(255 - coarse, PhotometricInterpretation="MONOCHROME1"),
        make_dicom(large, uid.JPEG2000Lossless, encode_jpeg_2000, BitsStored=12),
        make_dicom(large.astype(np.int16) - 2048, BitsStored=12),
        make_dicom(4095 - large, BitsStored=12, PhotometricInterpretation="MONOCHROME1"),
        encode_image(large, "TIFF"),
    ):
        assert_same_verdicts(f32_predictor, other, make_dicom(large, BitsStored=12))


def run_dcmtk(command, data, directory):
    (directory / "in.dcm").write_bytes(data)
    run_program(*command.split(), directory / "in.dcm", directory / "out")
    return (directory / "out").read_bytes()


@pytest.mark.parametrize(
    "command", ["dcmconv +tb", "dcmconv +td", "dcmconv +ti -F", "dcmcrle", "dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls"]
)
def test_what_dcmtk_encodes_gives_the_same_pixels(command, tmp_path):
    plain = make_dicom(TWELVE_BITS, BitsStored=12, WindowCenter=2000, WindowWidth=3000)
    assert (read(run_dcmtk(command, plain, tmp_path)).pixels == read(plain).pixels).all()


@pytest.mark.parametrize(
    ("encoding", "option"),
    [
        ("negative slope", "+Wi 1"),
        ("several windows", "+Wi 1"),
        ("sigmoid window", "+Wi 1"),
        ("VOI LUT", "+Wl 1"),
        ("modality LUT", "-W"),
        ("signed", "-W"),
        ("MONOCHROME1", "-W"),
        ("MONOCHROME1 and INVERSE", "-W"),
        ("an overlay in the unused bits", "-W"),
    ],
)
def test_the_display_transform_agrees_with_dcmtk(encoding, option, tmp_path):
    rendered = run_dcmtk(f"dcmj2pnm +on2 {option}", ENCODINGS[encoding](), tmp_path)
    assert abs(read(ENCODINGS[encoding]()).pixels.astype(float) - read(rendered).pixels).mean() < 1


def test_a_real_monochrome1_file_looks_as_a_viewer_shows_it():
    difference = read(read_public_file("RG1_J2KI.dcm")).pixels.astype(float) - read(encode_image(GREY)).pixels
    assert abs(difference).mean() < 2


def test_a_white_border_does_not_set_the_range():
    ten_bits = np.pad(GREY.astype(np.uint16) * 4, 100, constant_values=4095)
    assert (
        abs(read(make_dicom(ten_bits, BitsStored=12)).pixels.astype(float) - read(encode_image(GREY)).pixels).max() <= 1
    )


@pytest.mark.parametrize("method", METHODS)
def test_anatomy_that_saturates_at_the_padding_value_stays_white(method):
    saturated = 4095 - (TWELVE_BITS * (4095 / np.quantile(TWELVE_BITS, 0.9))).clip(0, 4095).astype(np.uint16)
    tags = {"syntax": uid.ImplicitVRLittleEndian, "PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12}
    tagged = make_dicom(saturated, PixelPaddingValue=0, **tags)
    untagged = make_dicom(saturated, **tags)
    assert (read(tagged, method).pixels == read(untagged, method).pixels).all()


def test_conflicting_inversion_tags_are_rejected_if_the_pixels_are_ambiguous():
    with pytest.raises(InputError, match="inversion"):
        read(
            make_dicom(
                np.tile(np.arange(400, dtype=np.uint16), (400, 1)) // 2 + np.arange(400, dtype=np.uint16)[:, None] % 2,
                PresentationLUTShape="INVERSE",
            )
        )


def test_a_tinted_radiograph_is_grey_and_a_photograph_is_not():
    for tint in ((0.6, 0.8, 1), (1, 0.85, 0.6)):
        radiograph = read(encode_image((RGB * tint).astype(np.uint8)))
        assert not radiograph.is_coloured
        assert abs(radiograph.pixels.astype(float) - read(encode_image(GREY)).pixels).mean() < 2
    assert read(encode_image(np.dstack([GREY, GREY[::-1], GREY[:, ::-1]]))).is_coloured
    assert read(encode_image(cv2.applyColorMap(GREY, cv2.COLORMAP_JET))).is_coloured


def test_one_decoding_serves_several_preprocessing_configs():
    configs = [RadiographPreprocessing(size=size, method=method) for size in (64, 320) for method in METHODS]
    combined = read_image(ENCODINGS["JPEG 2000"](), *configs).preprocessed
    for config in configs:
        assert (combined[config].pixels == read_image(make_dicom(TWELVE_BITS, BitsStored=12), config).pixels).all()


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "WEBP", "MPO"])
def test_a_raster_file_with_several_images_is_rejected(predictor, image_format):
    data = encode_image(GREY, image_format, save_all=True, append_images=[Image.fromarray(GREY[::-1])])
    with pytest.raises(InputError, match=f"{image_format} file holds several pages or frames") as raised:
        predictor.predict(data)
    assert raised.value.code == "unsupported_encoding"


def test_an_imagej_stack_behind_one_page_header_is_rejected():
    with pytest.raises(InputError, match="several pages"):
        read(encode_image(GREY, "TIFF", description="ImageJ=1.54f\nimages=2\nslices=2\n") + GREY.tobytes())


@pytest.mark.parametrize("thumbnail_index", [0, 1])
def test_a_tiff_thumbnail_is_not_a_second_image(thumbnail_index):
    pages = [(GREY, 0)]
    pages.insert(thumbnail_index, (GREY[::8, ::8], 1))
    stream = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(stream) as writer:
        for pixels, subfile_type in pages:
            Image.fromarray(pixels).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    np.testing.assert_array_equal(read(stream.getvalue()).pixels, read(encode_image(GREY)).pixels)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 300)),
    st.sampled_from([("u1", ()), ("i1", ()), ("u2", ()), ("i2", ()), ("u1", (3,)), ("u2", (3,))]),
    st.integers(1, 200),
    st.sampled_from([b"", b"\0", b"\0\0\7"]),
)
def test_rle_decodes_to_the_encoded_values(size, pixel_type, run_length, padding):
    dtype, sample_axis = pixel_type
    values = np.random.default_rng(size).integers(65536, size=size).astype(dtype)
    grey = values[:, np.arange(size[1]) // run_length]
    expected = np.dstack([grey, grey ^ 1, grey ^ 2]) if sample_axis else grey
    data = make_dicom(expected, uid.RLELossless, lambda frame: encode_rle(frame, padding))
    np.testing.assert_array_equal(make_frame_reader(parse_dicom(data))(0), expected, strict=True)


@pytest.mark.parametrize("name", ["MR_small_RLE.dcm", "SC_rgb_rle_2frame.dcm", "SC_rgb_rle_16bit.dcm"])
def test_rle_decodes_as_pydicom_does(name):
    path = Path(pydicom.data.get_testdata_file(name, download=False))
    expected = pydicom.pixels.pixel_array(path, index=0)
    np.testing.assert_array_equal(make_frame_reader(parse_dicom(path.read_bytes()))(0), expected)


@pytest.mark.parametrize("tags", [{"Rows": 501}, {"Rows": 100}, {"BitsAllocated": 16}], ids=str)
def test_rle_segments_that_contradict_the_tags_are_rejected(tags):
    with pytest.raises(InputError) as raised:
        read(make_dicom(GREY, uid.RLELossless, encode_rle, **tags))
    assert raised.value.code == "unreadable_file"


def test_a_header_without_pixel_data_is_rejected():
    data = make_dicom(GREY)
    with pytest.raises(InputError, match="no pixel data"):
        read(data[: -GREY.size - 12])


def test_a_preprocessing_bug_is_not_reported_as_an_input_error(monkeypatch):
    monkeypatch.setattr("demur.imaging.radiograph.preprocessing.normalise_contrast", lambda square: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        read(make_dicom(GREY))


@pytest.mark.parametrize(
    "encoding", ["implicit VR", "deflate", "JPEG 2000", "baseline JPEG", "RLE", "JPEG", "RGBA PNG"]
)
@pytest.mark.parametrize("kept_fraction", [0.1, 0.5, 0.98])
def test_a_truncated_file_is_rejected_as_incomplete(encoding, kept_fraction):
    data = ENCODINGS[encoding]()
    with pytest.raises(InputError) as raised:
        read(data[: int(kept_fraction * len(data))])
    assert raised.value.code == "incomplete_file"
