import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.samples import (
    FINDINGS,
    encode_image,
    load_chest_pixels,
    make_dicom,
    make_simulated_clip,
    make_zip,
    read_public_file,
)
from tests.servers import get_metric_values, run_demur, run_server


def test_http_cli_and_python_return_the_same_results(server, predictor, studies, tmp_path, monkeypatch):
    uploads = {"pa.dcm": read_public_file("RG1_J2KI.dcm"), "notes.txt": b"hello"}
    uploads["echo.zip"] = make_zip({clip.name: clip.read_bytes() for clip in sorted((studies / "study0001").iterdir())})
    for name, data in uploads.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)

    body = server.post("/predict?tau=0.3", files=[("file", upload) for upload in uploads.items()]).json()

    assert [result["kind"] for result in body["results"]] == ["chest_xray", "echo_study"]
    assert (list(body["results"][0]["findings"]), body["results"][0]["tau"]) == (FINDINGS, 0.3)
    assert [(skipped["file"], skipped["code"]) for skipped in body["skipped"]] == [("notes.txt", "unsupported_format")]
    assert json.loads(run_demur("predict", *uploads, "--json", "--tau", 0.3).stdout) == body
    assert predictor.predict(*uploads, tau=0.3).model_dump(mode="json") == body


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "video/mp4", "multipart/form-data"])
def test_raw_body_type_is_detected_from_its_content(server, content_type):
    response = server.post(
        "/predict", content=encode_image(load_chest_pixels()), headers={"content-type": content_type}
    )
    assert response.json()["results"][0]["kind"] == "chest_xray"


FORM_HEADERS = {"content-type": "multipart/form-data; boundary=x"}
UNTERMINATED_PART = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nabc'


@pytest.mark.parametrize(
    ("make_request", "status", "code"),
    [
        (lambda: {"content": b""}, 400, "empty_input"),
        (lambda: {"content": b"plain text, " * 30}, 415, "unsupported_format"),
        (lambda: {"content": read_public_file("RG1_J2KI.dcm")[:300_000]}, 422, "incomplete_file"),
        (lambda: {"content": make_dicom(load_chest_pixels(), Modality="MR")}, 422, "unsupported_modality"),
        (lambda: {"files": [("file", b"a"), ("file", b"")]}, 422, "no_readable_file"),
        (lambda: {"content": UNTERMINATED_PART, "headers": FORM_HEADERS}, 400, "malformed_request"),
        (lambda: {"content": b"no parts here", "headers": FORM_HEADERS}, 400, "malformed_request"),
        (lambda: {"content": encode_image(load_chest_pixels()), "params": {"tau": "2"}}, 422, "invalid_parameter"),
        (lambda: {"content": encode_image(load_chest_pixels()), "params": {"tua": "0.2"}}, 422, "invalid_parameter"),
        (
            lambda: {"files": {"file": encode_image(load_chest_pixels())}, "data": {"tau": "0.2"}},
            422,
            "invalid_parameter",
        ),
    ],
)
def test_invalid_input_returns_problem_details_and_the_service_recovers(server, make_request, status, code):
    response = server.post("/predict", **make_request())
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert (response.json()["status"], response.json()["code"]) == (status, code)
    assert server.post("/predict", content=make_simulated_clip()).status_code == 200


def test_unknown_route_or_method_returns_problem_details(server):
    assert server.get("/nothing").json()["code"] == "not_found"
    response = server.get("/predict")
    assert response.json()["code"] == "method_not_allowed"
    assert response.headers["allow"] == "POST"


def test_models_route_reports_the_engine_and_decision_rules(server, predictor):
    chest_model, echo_model = server.get("/models").json()["models"]
    assert chest_model["version"] == predictor.tasks[0].identity.version
    assert chest_model["engine"]["name"] == {"cpu": "openvino", "cuda": "onnxruntime"}[chest_model["engine"]["device"]]
    assert (
        chest_model["findings"]["edema"]["negative_below"]
        == predictor.tasks[0].card.calibration.findings["edema"].negative_below
    )
    assert echo_model["simulated"]


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/page/worklist/editor.js", "text/javascript"),
        ("/page/page.css", "text/css"),
        ("/page/icon.svg", "image/svg+xml"),
    ],
)
def test_page_files_have_security_headers_also_when_revalidated(server, path, media_type):
    response = server.get(path)
    revalidated = server.get(path, headers={"If-None-Match": response.headers["etag"]})
    assert response.status_code == 200
    assert response.headers["content-type"].partition(";")[0] == media_type
    assert revalidated.status_code == 304
    for headers in (response.headers, revalidated.headers):
        assert "default-src 'self'" in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"
        assert headers["cache-control"] == "no-cache"


@pytest.mark.parametrize("path", ["/page/missing.js", "/page/", "/page/%2e%2e/page.py"])
def test_page_serves_only_its_static_files(server, path):
    assert server.get(path).json()["code"] == "not_found"


def test_docs_page_loads_no_external_resource(server):
    links = re.findall(r'(?:src|href)="([^"]+)"', server.get("/docs").text)
    assert len(links) >= 2
    assert all(link.startswith("/") and server.get(link).status_code == 200 for link in links)
    assert {"tau", "group", "views", "heat_maps", "previews"} <= {
        parameter["name"] for parameter in server.get("/openapi.json").json()["paths"]["/predict"]["post"]["parameters"]
    }


def test_health_probes_are_answered_during_a_prediction(server):
    exam = make_zip({f"{index}.png": encode_image(load_chest_pixels()[index:]) for index in range(40)})
    probe_count = 0
    with ThreadPoolExecutor() as pool:
        future = pool.submit(server.post, "/predict", content=exam)
        while not future.done():
            probe_count += server.get("/healthz").status_code == 200
            time.sleep(0.01)
    assert len(future.result().json()["results"]) == 40
    # A blocked loop would answer only during the upload and once at the end.
    assert probe_count > 20


def test_concurrent_requests_get_matching_responses(server, predictor):
    images = [encode_image(load_chest_pixels()[15 * index :]) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        bodies = list(pool.map(lambda image: server.post("/predict", content=image).json(), images))
    assert bodies == [predictor.predict(image).model_dump(mode="json") for image in images]


def test_dicomweb_parts_are_read_like_form_parts(server):
    files = [make_dicom(load_chest_pixels()), make_simulated_clip()]
    parts = b"".join(b"--x y\r\nContent-Type: application/dicom\r\n\r\n" + file + b"\r\n" for file in files)
    headers = {"content-type": 'multipart/related; type="application/dicom"; boundary="x y"'}
    expected = server.post("/predict", files=[("file", (None, file)) for file in files]).json()
    assert [result["files"] for result in expected["results"]] == [["upload-1"], ["upload-2"]]
    for preamble in (b"", b"\r\n", b"A preamble.\r\n"):
        assert server.post("/predict", content=preamble + parts + b"--x y--", headers=headers).json() == expected


def test_metrics_start_at_zero_and_count_requests(predictor):
    flags, expected = (getattr(predictor.tasks[0].card.calibration, name) for name in ("flags", "expected_abstention"))
    with run_server() as client:
        assert get_metric_values(client, "demur_decisions_total") == [0] * (len(FINDINGS) * 3 + len(flags) + 3 + 4)
        assert set(get_metric_values(client, "demur_abstentions_total")) == {0}
        assert len(get_metric_values(client, "demur_expected_abstention_ratio")) == len(expected) + 1

        files = [("file", make_dicom(load_chest_pixels())), ("file", make_simulated_clip("A4C")), ("file", b"text")]
        result = client.post("/predict", files=files).json()["results"][0]
        verdicts = {**result["findings"], "triage": result["triage"]}
        verdicts |= {name: {"decision": "positive"} for name in result["flags"]}
        client.post("/predict", content=b"text")
        for name, verdict in verdicts.items():
            assert get_metric_values(client, "demur_decisions_total", finding=name, decision=verdict["decision"]) == [1]
        assert sum(get_metric_values(client, "demur_decisions_total")) == len(verdicts) + 1
        assert get_metric_values(
            client, "demur_abstentions_total", finding="aortic_stenosis", reason="no_usable_clips"
        ) == [1]
        assert get_metric_values(client, "demur_skipped_files_total", code="unsupported_format") == [1]
        assert get_metric_values(client, "demur_requests_total", code="ok") == [1]
        assert get_metric_values(client, "demur_requests_total", code="unsupported_format") == [1]
        assert get_metric_values(client, "demur_stage_seconds_count") == [1] * 4
