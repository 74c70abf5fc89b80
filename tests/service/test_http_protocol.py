"""HTTP as real clients and load balancers speak it."""

import json
import socket
import time
import urllib.error
import urllib.request
from contextlib import closing
from http.client import HTTPConnection

import pytest

from demur.settings import read_settings
from tests.programs import run_program, wait_until
from tests.samples import encode_image, load_chest_pixels
from tests.servers import begin_upload, build_environment, get_metric_values, read_response, run_server

KEY = {"X-API-Key": "key"}
# As Java's HttpClient sends them.
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}


@pytest.fixture(scope="module")
def limited_server():
    limits = {"max_requests": 1, "max_body_mb": 50, "upload_timeout_s": 3, "keep_alive_s": 1}
    with run_server(env=build_environment(api_keys="key", **limits)) as client:
        client.headers.update(KEY | {"Connection": "close"})
        yield client


def connect(client):
    return closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=60))


def test_a_request_that_offers_an_upgrade_keeps_its_body_and_its_connection(server):
    image = encode_image(load_chest_pixels())
    expected = server.post("/predict", content=image).json()
    with connect(server) as connection:
        for body in (image, iter([image[:9], image[9:]]), image):
            connection.request("POST", "/predict", body, H2C)
            assert read_response(connection).json() == expected
            assert connection.sock is not None


@pytest.mark.parametrize("cut", [30, 60, 75, 90, 200])
def test_upgrade_is_declined_at_any_packet_boundary(server, cut):
    request = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nConnection: upgrade, close\r\n"
    request += b"Content-Length: 8\r\n\r\nno image"
    with socket.create_connection((server.base_url.host, server.base_url.port), 60) as connection:
        connection.sendall(request[:cut])
        time.sleep(0.02)
        connection.sendall(request[cut:])
        assert b'"unsupported_format"' in b"".join(iter(lambda: connection.recv(4096), b""))


def test_curl_with_http2(server, tmp_path):
    (tmp_path / "chest.png").write_bytes(encode_image(load_chest_pixels()))
    options = ["--silent", "--noproxy", "*", "--http2", "--data-binary", "@chest.png"]
    assert json.loads(run_program("curl", *options, f"{server.base_url}/predict", cwd=tmp_path))["results"]


def test_an_idle_connection_outlasts_a_load_balancers(server):
    assert read_settings().keep_alive_s > 60
    with connect(server) as connection:
        connection.request("GET", "/healthz")
        read_response(connection)
        connection.sock.settimeout(5.5)  # uvicorn's own limit is 5 s
        with pytest.raises(TimeoutError):
            connection.sock.recv(1)


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHo", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_a_connection_without_a_request_is_closed_after_the_set_time(limited_server, sent):
    with socket.create_connection((limited_server.base_url.host, limited_server.base_url.port), 30) as connection:
        connection.sendall(sent)
        received = b"".join(iter(lambda: connection.recv(4096), b""))
    assert received.startswith(b"HTTP/1.1 200") == sent.endswith(b"\r\n")


def get_error_response(client, path, size, headers):
    """Return the status and code of a rejected request. urllib sends the whole body before it reads."""
    request = urllib.request.Request(f"{client.base_url}{path}", bytes(size), headers)
    with pytest.raises(urllib.error.HTTPError) as error:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    with error.value as response:
        return response.status, json.load(response)["code"]


def test_a_client_that_sends_everything_first_still_reads_an_early_refusal(limited_server):
    assert get_error_response(limited_server, "/predict", 100_000_000, {}) == (401, "unauthorized")
    assert get_error_response(limited_server, "/predict", 60_000_000, KEY) == (413, "too_large")
    assert get_error_response(limited_server, "/predict?tau=7", 30_000_000, KEY) == (422, "invalid_parameter")
    with begin_upload(limited_server, 1000, **KEY):
        wait_until(lambda: get_metric_values(limited_server, "demur_queue_depth") == [1])
        assert get_error_response(limited_server, "/predict", 30_000_000, KEY) == (429, "overloaded")
    wait_until(lambda: get_metric_values(limited_server, "demur_queue_depth") == [0])


def test_connection_is_reusable_after_a_rejected_body(limited_server):
    with connect(limited_server) as connection:
        for body, headers, status in ((bytes(20_000_000), {}, 401), (encode_image(load_chest_pixels()), KEY, 200)):
            connection.request("POST", "/predict", body, headers)
            assert read_response(connection).status_code == status
            assert connection.sock is not None


@pytest.mark.parametrize(("chunk", "pause_s"), [(bytes(1_000_000), 0), (b".", 0.1)], ids=["bytes", "time"])
def test_a_refused_body_is_read_only_up_to_a_limit(limited_server, chunk, pause_s):
    def send_chunks(connection):
        for _ in range(200):
            connection.send(chunk)
            time.sleep(pause_s)

    with begin_upload(limited_server, 10**9) as connection, pytest.raises(ConnectionError):
        send_chunks(connection)
