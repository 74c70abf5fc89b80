"""Every input gets a result or a client error."""

import io
import resource

import pydicom
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import datadict, uid
from pydicom.dataelem import RawDataElement
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.oversized import OVERSIZED, make_oversized_jpeg_xl
from tests.samples import (
    encode_image,
    encode_jpeg,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    make_zip,
)
from tests.servers import run_server

SMALL_CHEST = load_chest_pixels()[::2, ::10].copy()
SMALL_CLIP = make_cine_frames()[:30, ::4, ::4].copy()


def assert_result_or_client_error(response):
    body = response.json()
    if response.status_code == 200:
        assert body["results"]
    else:
        assert response.status_code in (400, 413, 415, 422), body
        assert body["code"] != "decoding_timeout"
        assert "crashed" not in body["detail"]


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [
        make_dicom(SMALL_CHEST, WindowCenter=128, WindowWidth=256),
        make_dicom(SMALL_CHEST, uid.DeflatedExplicitVRLittleEndian),
        make_dicom(SMALL_CHEST, uid.JPEGBaseline8Bit, encode_jpeg),
        make_cine(SMALL_CLIP, syntax=uid.JPEGBaseline8Bit, encode=encode_jpeg),
        *(encode_image(SMALL_CHEST, kind) for kind in ("PNG", "JPEG", "TIFF")),
        encode_video(SMALL_CLIP, directory / "clip.mp4"),
        encode_video(SMALL_CLIP, directory / "clip.avi", "MJPG"),
        make_zip({"chest.dcm": make_dicom(SMALL_CHEST)}),
    ]


@settings(max_examples=150)
@given(st.data())
def test_truncated_or_corrupted_bytes_get_a_result_or_a_client_error(server, valid_files, data):
    damaged = bytearray(valid_files[data.draw(st.integers(0, len(valid_files) - 1))])
    headers = st.integers(-min(700, len(damaged)), min(700, len(damaged)) - 1)  # at either end
    for offset, value in data.draw(st.lists(st.tuples(headers, st.integers(0, 255)), max_size=4)):
        damaged[offset] = value
    length = data.draw(st.none() | st.integers(0, len(damaged)))
    assert_result_or_client_error(server.post("/predict", content=bytes(damaged[:length])))


TAGS = """Rows Columns BitsAllocated BitsStored SamplesPerPixel PixelRepresentation PhotometricInterpretation
    NumberOfFrames WindowCenter WindowWidth VOILUTFunction RescaleSlope RescaleIntercept PixelPaddingValue Modality
    ViewPosition PatientAge PatientBirthDate PatientName PatientSex StudyDate StudyInstanceUID SOPInstanceUID
    SpecificCharacterSet FrameTime FrameTimeVector CineRate HeartRate PixelAspectRatio VOILUTSequence
    SequenceOfUltrasoundRegions"""
INVALID_VALUES = [
    b"",
    b"0 ",
    b"-1",
    b"NaN ",
    b"1e308 ",
    b"1e-300",
    b"1,5 ",
    b"2\\0 ",
    b"\0\0",
    b"\xff\xff",
    b"999Y",
    b"9" * 400,
]


@settings(max_examples=200)
@given(
    st.booleans(),
    st.dictionaries(st.sampled_from(TAGS.split()), st.sampled_from(INVALID_VALUES), min_size=1, max_size=3),
    st.sampled_from(["application/json", "application/dicom"]),
)
def test_invalid_tag_values_get_a_result_or_a_client_error(server, is_clip, invalid_tags, accept):
    identity = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}
    valid_file = make_cine(SMALL_CLIP, **identity) if is_clip else make_dicom(SMALL_CHEST, **identity)
    dataset = pydicom.dcmread(io.BytesIO(valid_file))
    stream = io.BytesIO()
    for keyword, value in invalid_tags.items():
        tag = pydicom.tag.Tag(keyword)
        dataset._dict[tag] = RawDataElement(tag, datadict.dictionary_VR(tag)[:2], len(value), value, 0, False, True)
    stream.write(valid_file[: 144 + int.from_bytes(valid_file[140:144], "little")])
    writer = pydicom.filebase.DicomFileLike(stream)
    writer.is_little_endian = True
    writer.is_implicit_VR = False
    for tag in sorted(dataset._dict):
        pydicom.filewriter.write_data_element(writer, dataset._dict[tag])

    response = server.post("/predict", content=stream.getvalue(), headers={"accept": accept})

    if response.headers["content-type"] == "application/dicom":
        assert pydicom.dcmread(io.BytesIO(response.content)).Modality == "SR"
    elif response.status_code != 406:
        assert_result_or_client_error(response)


def test_every_response_conforms_to_the_openapi_schema(server):
    schema = schemathesis.openapi.from_dict(server.get("/openapi.json").json())
    predict = schema["/predict"]["POST"]
    modes = st.sampled_from(list(schemathesis.GenerationMode))
    conforms = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]

    @given(modes.flatmap(lambda mode: predict.as_strategy(generation_mode=mode)) | schema.as_strategy())
    def check(case):
        case.call_and_validate(base_url=str(server.base_url), checks=[not_a_server_error, *conforms])

    check()


@pytest.fixture(scope="module")
def memory_limited_server():
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)

    with run_server(preexec_fn=limit_memory) as client:
        yield client


@pytest.mark.parametrize("case_name", OVERSIZED)
def test_input_past_a_limit_is_rejected_before_memory_is_allocated(memory_limited_server, case_name):
    problem = memory_limited_server.post("/predict", content=OVERSIZED[case_name]()).json()
    assert problem["code"] == "too_large"
    assert "more memory" not in problem["detail"]


def test_a_jpeg_xl_frame_larger_than_its_tags_is_rejected(server):
    assert server.post("/predict", content=make_oversized_jpeg_xl()).json()["code"] == "unreadable_file"
