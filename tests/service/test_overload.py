"""Tests the service under overload, with stalled clients, and with a blocked log pipe."""

import io
import subprocess
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil
import pytest

from demur.api.admission import SMALL_REQUEST_BYTES, AdmissionController
from demur.errors import RequestError
from tests.programs import wait_until
from tests.samples import encode_image, load_chest_pixels, make_dicom, make_zip
from tests.servers import (
    begin_upload,
    build_environment,
    get_metric_values,
    list_decoder_processes,
    read_audit_entries,
    read_response,
    run_server,
)

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}


def encode_part(content):
    return b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + content + b"\r\n"


def get_queue_depth(client):
    return get_metric_values(client, "demur_queue_depth")[0]


@pytest.fixture(scope="module")
def limited_server():
    with run_server(env=build_environment(max_requests=3, max_body_mb=8, upload_timeout_s=2)) as client:
        yield client


def test_full_queue_returns_429_until_stalled_uploads_time_out(limited_server):
    with ExitStack() as stack:
        stalled = [stack.enter_context(begin_upload(limited_server, 1000, b"DICM")) for _ in range(3)]
        wait_until(lambda: get_queue_depth(limited_server) == 3)
        response = limited_server.post("/predict", content=encode_image(load_chest_pixels()))
        assert (response.status_code, response.json()["code"]) == (429, "overloaded")
        assert int(response.headers["retry-after"]) > 0
        assert [read_response(connection).json()["code"] for connection in stalled] == ["upload_timeout"] * 3
    assert limited_server.post("/predict", content=encode_image(load_chest_pixels())).status_code == 200
    assert (get_queue_depth(limited_server), get_metric_values(limited_server, "demur_bytes_in_flight")) == (0, [0])


def test_slow_upload_times_out(limited_server):
    with begin_upload(limited_server, 1_000_000) as connection:
        wait_until(lambda: get_queue_depth(limited_server) == 1)
        wait_until(lambda: not get_queue_depth(limited_server) or connection.send(b"."))
    wait_until(lambda: read_audit_entries(limited_server)[-1].get("code") == "upload_timeout")


def test_oversized_body_is_rejected_by_content_length_or_while_streaming(limited_server):
    with begin_upload(limited_server, 8_000_001) as connection:
        assert read_response(connection).status_code == 413
    assert limited_server.post("/predict", content=iter([bytes(5_000_000)] * 2)).status_code == 413
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w") as stored:
        stored.writestr("blank", bytes(9_000_000))
    assert limited_server.post("/predict", content=make_zip({"inner.zip": inner.getvalue()})).status_code == 413


def test_excess_clients_get_429_or_a_matching_response(limited_server):
    files = [make_dicom(load_chest_pixels(), StudyInstanceUID=f"1.2.{index}") for index in range(60)]
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda file: limited_server.post("/predict", content=file), files))
    assert {response.status_code for response in responses} == {200, 429}
    for index, response in enumerate(responses):
        assert response.status_code == 429 or response.json()["results"][0]["study_uid"] == f"1.2.{index}"


def test_client_disconnect_cancels_its_job(server):
    exam = make_zip(dict.fromkeys(map(str, range(3000)), encode_image(load_chest_pixels()[::2, ::16])))
    initial_count = sum(get_metric_values(server, "demur_decisions_total", finding="triage"))
    with begin_upload(server, len(exam), exam):
        wait_until(lambda: get_queue_depth(server) == 1)
        # A large exam does not block a single radiograph.
        assert server.post("/predict", content=encode_image(load_chest_pixels())).status_code == 200
        assert get_queue_depth(server) == 1
    wait_until(lambda: read_audit_entries(server)[-1].get("code") == "client_left")
    assert sum(get_metric_values(server, "demur_decisions_total", finding="triage")) == initial_count + 1


def test_parts_are_released_after_decoding(server):
    blank = encode_part(bytes(1_000_000))
    with begin_upload(server, 200 * len(blank), 150 * blank, **FORM_HEADERS):
        assert 0 < get_metric_values(server, "demur_bytes_in_flight")[0] < 40_000_000
    wait_until(lambda: get_metric_values(server, "demur_bytes_in_flight") == [0])


def test_declared_bytes_reserve_no_memory(server):
    with ExitStack() as stack:
        for size in (2_000_000_000, *[100_000_000] * 5):
            stack.enter_context(begin_upload(server, size, b"DICM"))
        wait_until(lambda: get_queue_depth(server) == 6)
        assert server.post("/predict", content=encode_image(load_chest_pixels())).status_code == 200
        assert get_metric_values(server, "demur_bytes_in_flight") == [24]


def test_immediate_retries_are_rate_limited():
    """The limit is 200 rejections per second. A slow machine only lowers the count."""

    def retry(_):
        statuses = []
        while time.monotonic() < start + 1:
            with begin_upload(client, 4, b"DICM") as connection, connection.getresponse() as response:
                statuses.append(response.status)
        return statuses

    with (
        run_server(env=build_environment(max_requests=1)) as client,
        begin_upload(client, 9),
        ThreadPoolExecutor(20) as pool,
    ):
        wait_until(lambda: get_queue_depth(client) == 1)
        start = time.monotonic()
        statuses = [status for client_statuses in pool.map(retry, range(20)) for status in client_statuses]
        assert set(statuses) == {429}
        assert len(statuses) <= 1.1 * 200 * (time.monotonic() - start)
        wait_until(lambda: get_metric_values(client, "demur_requests_total", code="overloaded") == [len(statuses)])


def test_blocked_stderr_drops_and_counts_log_lines_without_blocking_requests():
    def send_requests(count):
        with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=20)) as connection:
            for _ in range(count):
                connection.request("GET", "/models", headers={"Host": "elsewhere.example"})
                connection.getresponse().read()

    with run_server(stderr=subprocess.PIPE) as client, ThreadPoolExecutor(1) as reader:
        try:
            send_requests(11_000)
            assert client.post("/predict", content=encode_image(load_chest_pixels())).status_code == 200
            (dropped,) = get_metric_values(client, "demur_dropped_log_lines_total")
        finally:
            stderr_future = reader.submit(client.process.stderr.read)
            client.process.terminate()
        assert 0 < dropped == 11_001 - stderr_future.result().count(b'"request_id"')


def test_sigterm_stops_the_service_while_stderr_is_blocked():
    with run_server("--models", "echo", stderr=subprocess.PIPE) as client:
        for _ in range(1000):  # over 100 kB of audit lines, which fills the 64 kB pipe
            client.get("/missing")
        client.process.terminate()
        assert client.process.wait(30) == 0
        assert client.process.stderr.read().count(b'"request_id"') < 1000


def test_one_of_two_uploads_that_exceed_capacity_together_continues():
    admission = AdmissionController(max_requests=4, max_body_bytes=10 * SMALL_REQUEST_BYTES)
    with admission.admit(0) as first, admission.admit(0) as second:
        first.reserve(5 * SMALL_REQUEST_BYTES)
        second.reserve(5 * SMALL_REQUEST_BYTES)
        with pytest.raises(RequestError, match="busy"):
            second.reserve(1)
        first.reserve(SMALL_REQUEST_BYTES)
        assert first.held_bytes == 6 * SMALL_REQUEST_BYTES


def test_large_uploads_leave_slots_and_bytes_for_radiographs():
    admission = AdmissionController(max_requests=4, max_body_bytes=10 * SMALL_REQUEST_BYTES)
    large = 5 * SMALL_REQUEST_BYTES
    with admission.admit(large) as first, admission.admit(large) as second:
        first.reserve(large)
        second.reserve(large)
        with pytest.raises(RequestError, match="busy"):
            second.reserve(1)
        with pytest.raises(RequestError, match="busy"), admission.admit(large):
            pass
        with admission.admit(60_000_000) as radiograph:
            radiograph.reserve(60_000_000)
            assert admission.held_bytes == 2 * large + 60_000_000
    assert admission.held_bytes == 0


def test_request_timeout_applies_and_sigterm_finishes_accepted_requests():
    image = encode_image(load_chest_pixels())
    with run_server(env=build_environment(request_timeout_s=5)) as client:
        exam = make_zip(dict.fromkeys(map(str, range(9000)), encode_image(load_chest_pixels()[::2, ::16])))
        assert "limit of 5 s" in client.post("/predict", content=exam).json()["detail"]

        workers = list_decoder_processes(client)
        with begin_upload(client, len(image), image[:100]) as connection:
            wait_until(lambda: get_queue_depth(client) == 1)
            for process in (client.process, *workers):
                process.terminate()
            wait_until(lambda: "Shutting down" in client.log())
            connection.send(image[100:])
            assert read_response(connection).status_code == 200
        client.process.wait(60)
        wait_until(
            lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
        )
