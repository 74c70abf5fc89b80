"""POST /image: the rendering of a radiograph for the page's viewer."""

import hashlib
import io

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.programs import wait_until
from tests.samples import encode_image, encode_jpeg_2000, make_dicom, make_simulated_clip, make_zip
from tests.servers import begin_upload, build_environment, get_metric_values, read_audit_entries, run_server


def make_ramp(rows, columns, max_value=255):
    """Return an image whose brightness rises linearly from left to right."""
    return np.tile(np.linspace(0, max_value, columns).round(), (rows, 1)).astype(np.min_scalar_type(max_value))


def post_image(server, data, body=None, **options):
    """Request the image of the file `data`, and upload `body` in its place if that is given."""
    parameters = {"sha256": hashlib.sha256(data).hexdigest()}
    return server.post("/image", params=parameters, content=body or data, **options)


def decode_response(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "image/png"), response.text
    return np.asarray(Image.open(io.BytesIO(response.content))).astype(int)


@pytest.mark.parametrize(
    ("stored_shape", "tags", "expected_shape"),
    [
        ((3200, 2400), {}, (1536, 1152)),
        ((1000, 2000), {}, (768, 1536)),
        ((600, 400), {}, (600, 400)),
        ((300, 600), {"PixelSpacing": [0.2, 0.1]}, (600, 600)),
        ((600, 400), {"PixelSpacing": [0, 0], "PixelAspectRatio": [1, 100]}, (600, 400)),
    ],
)
def test_image_keeps_its_aspect_ratio_at_up_to_1536_px(server, stored_shape, tags, expected_shape):
    response = post_image(server, make_dicom(make_ramp(*stored_shape), **tags))

    np.testing.assert_allclose(decode_response(response), make_ramp(*expected_shape), atol=3)
    assert response.headers["cache-control"] == "no-store"


def test_inverted_and_compressed_12_bit_files_render_like_a_plain_one(server):
    ramp = make_ramp(400, 3200, 4095)
    files = [
        make_dicom(4095 - ramp, BitsStored=12, HighBit=11, PhotometricInterpretation="MONOCHROME1"),
        make_dicom(ramp, uid.JPEG2000Lossless, encode_jpeg_2000),
        encode_image(ramp),
    ]
    for data in files:
        np.testing.assert_allclose(decode_response(post_image(server, data)), make_ramp(192, 1536), atol=3)


def test_display_shutter_is_black(server):
    edges = {"LeftVertical": 1, "RightVertical": 300, "UpperHorizontal": 1, "LowerHorizontal": 400}
    tags = {f"Shutter{side}Edge": value for side, value in edges.items()}

    pixels = decode_response(post_image(server, make_dicom(make_ramp(400, 400), ShutterShape="RECTANGULAR", **tags)))

    assert (pixels[:, 300:].max(), pixels[:, 299].min()) == (0, 255)


def test_hash_of_each_result_selects_its_own_file_among_equal_names(server):
    ramps = [make_ramp(300, columns) for columns in (300, 400, 500)]
    first, second, third = (make_study_radiograph(make_study_tags(), ramp) for ramp in ramps)
    archives = [
        make_zip({"IM1": first, "notes.txt": b"text"}),
        make_zip({"IM1": second, "a.zip": make_zip({"IM1": third})}),
    ]
    form = [("file", ("export.zip", archive)) for archive in archives]

    results = server.post("/predict?previews=true", files=form).json()["results"]

    responses = [server.post("/image", params={"sha256": result["sha256"]}, files=form) for result in results]
    assert [decode_response(response).shape for response in responses] == [ramp.shape for ramp in ramps]
    assert "sha256" not in server.post("/predict", content=first).json()["results"][0]


def test_other_file_clip_or_invalid_hash_is_rejected(server):
    radiograph = encode_image(make_ramp(300, 300))
    responses = [
        post_image(server, radiograph, body=encode_image(make_ramp(300, 301))),
        post_image(server, make_simulated_clip()),
        post_image(server, make_dicom(make_ramp(300, 300), BodyPartExamined="KNEE")),
        server.post("/image?sha256=12", content=radiograph),
    ]
    expected_codes = ["not_found", "unsupported_modality", "unsupported_body_part", "invalid_parameter"]
    assert [response.json()["code"] for response in responses] == expected_codes


def test_image_has_the_keys_limits_and_decoders_of_predict_and_is_not_counted_or_recorded(tmp_path):
    data = make_study_radiograph(make_study_tags())
    settings = {"api_keys": "full-key", "predict_keys": "predict-key", "max_requests": 1, "max_body_mb": 5}
    environment = build_environment(faults=True, **settings)
    with run_server("--models", "chest", "--records", tmp_path / "records.db", env=environment) as server:
        assert post_image(server, data).status_code == 401
        server.headers["x-api-key"] = "full-key"
        assert post_image(server, data, headers={"x-api-key": "predict-key"}).status_code == 200
        assert post_image(server, data + bytes(6_000_000)).status_code == 413
        assert post_image(server, data + b"FAULT:crash").json()["detail"] == "The decoder crashed on this file."

        assert server.get("/records").json()["records"] == []
        for name in ("demur_requests_total", "demur_decisions_total", "demur_predict_seconds_count"):
            assert set(get_metric_values(server, name)) == {0}
        wait_until(lambda: len(read_audit_entries(server)) >= 4)
        assert [entry["route"] for entry in read_audit_entries(server)[:4]] == ["/image"] * 4

        with begin_upload(server, 1000, **{"X-API-Key": "full-key"}):
            wait_until(lambda: get_metric_values(server, "demur_queue_depth") == [1])
            assert post_image(server, data).status_code == 429
