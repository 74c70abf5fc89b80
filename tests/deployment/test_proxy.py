"""A real nginx, with the configuration in docs/deployment.md, in front of the real service."""

import re
import ssl
import tempfile
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path

import httpx
import numpy as np
import pytest
import trustme

from tests.programs import ROOT, start_program, wait_until
from tests.samples import load_chest_pixels, make_dicom
from tests.servers import build_environment, find_free_port, get_metric_values, read_response, run_server

(DOCUMENTED_CONFIG,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
KEY_HEADER = {"X-API-Key": "key"}
SPOOL_NAMES = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture(scope="module")
def service():
    with run_server(env=build_environment(api_keys="key", max_requests=1, max_body_mb=50)) as client:
        client.headers.update(KEY_HEADER)
        yield client


@contextmanager
def run_nginx(site_config, service):
    """Start nginx on `site_config` and yield a client. The spool directories are removed, so that spooling fails."""
    authority = trustme.CA()
    port = find_free_port()
    ssl_context = ssl.create_default_context()
    authority.configure_trust(ssl_context)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(directory / "demur.crt")
        certificate.private_key_pem.write_to_path(directory / "demur.key")
        site_config = site_config.replace("listen 443", f"listen 127.0.0.1:{port}").replace(
            "/etc/ssl/demur", directory_name
        )
        site_config = site_config.replace("127.0.0.1:8000", service.base_url.netloc.decode())
        spool_directives = "".join(f"{spool}_temp_path {directory / spool};" for spool in SPOOL_NAMES)
        main_config = (
            f"daemon off; master_process off; pid pid; events {{}} http {{ {spool_directives} {site_config} }}"
        )
        (directory / "nginx.conf").write_text(main_config)
        with (
            start_program("nginx", "-p", directory, "-e", "stderr", "-c", "nginx.conf") as log,
            httpx.Client(
                base_url=f"https://127.0.0.1:{port}", verify=ssl_context, timeout=60, trust_env=False
            ) as client,
        ):
            wait_until(lambda: client.get("/readyz").is_success, log)
            for spool in SPOOL_NAMES:
                (directory / spool).rmdir()
            client.log = log
            client.connect = lambda: closing(HTTPSConnection("127.0.0.1", port, context=ssl_context, timeout=60))
            yield client


@pytest.fixture(scope="module")
def proxy(service):
    with run_nginx(DOCUMENTED_CONFIG, service) as client:
        yield client


@pytest.fixture(scope="module")
def radiograph():
    return make_dicom(np.kron(load_chest_pixels(), np.ones((6, 6), np.uint8)))


def is_idle(service):
    return get_metric_values(service, "demur_queue_depth") == [0]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_reaches_the_service_while_it_is_still_being_sent(service, proxy, radiograph, chunked):
    def iter_chunks():
        yield radiograph[:5_000_000]
        wait_until(lambda: get_metric_values(service, "demur_bytes_in_flight")[0] > 4_000_000, proxy.log)
        yield radiograph[5_000_000:]

    headers = KEY_HEADER if chunked else KEY_HEADER | {"Content-Length": str(len(radiograph))}
    response = proxy.post("/predict?heat_maps=1&previews=1", content=iter_chunks(), headers=headers)
    assert response.json() == service.post("/predict?heat_maps=1&previews=1", content=radiograph).json()


def test_nothing_is_spooled_though_it_would_be_by_default(service, proxy, radiograph):
    files = [("file", make_dicom(load_chest_pixels()[top:])) for top in range(12)]
    with proxy.stream("POST", "/predict?heat_maps=1&previews=1", files=files, headers=KEY_HEADER) as response:
        wait_until(lambda: is_idle(service))  # the response is complete but not yet read
        assert len(response.read()) > 500_000
    assert proxy.post("/predict", content=radiograph, headers=KEY_HEADER).status_code == 200
    assert "open()" not in proxy.log()
    with run_nginx(re.sub(r"proxy_request_buffering .*", "", DOCUMENTED_CONFIG), service) as buffering_proxy:
        with buffering_proxy.connect() as connection:
            connection.request("POST", "/predict", radiograph[:50_000], KEY_HEADER)
            assert read_response(connection).status_code == 500
        assert "open()" in buffering_proxy.log()


def test_error_responses_reach_a_client_that_sends_its_entire_body_first(service, proxy):
    def post_rejected_upload(path, size, headers):
        with proxy.connect() as connection:
            connection.request("POST", path, bytes(size), headers | {"Connection": "close"})
            response = read_response(connection)
        assert response.headers["content-type"] == "application/problem+json"
        return response.status_code, response.json()["code"], "retry-after" in response.headers

    assert post_rejected_upload("/predict", 30_000_000, {}) == (401, "unauthorized", False)
    assert post_rejected_upload("/predict", 120_000_000, KEY_HEADER) == (413, "too_large", False)
    assert post_rejected_upload("/predict?tau=7", 30_000_000, KEY_HEADER) == (422, "invalid_parameter", False)
    assert post_rejected_upload("/predict", 30_000_000, KEY_HEADER) == (415, "unsupported_format", False)
    with proxy.connect() as stalled_connection:
        stalled_connection.request("POST", "/predict", b"DICM", KEY_HEADER | {"Content-Length": "1000"})
        wait_until(lambda: not is_idle(service))
        assert post_rejected_upload("/predict", 30_000_000, KEY_HEADER) == (429, "overloaded", True)
    wait_until(lambda: is_idle(service))


def test_with_no_key_the_page_works_under_the_proxys_name_and_other_sites_do_not(server):
    with run_nginx(DOCUMENTED_CONFIG, server) as proxy:
        origins = [str(proxy.base_url), "https://elsewhere.example"]
        assert [proxy.get("/models", headers={"Origin": origin}).status_code for origin in origins] == [200, 403]
        assert proxy.get("/models", headers={"Host": "elsewhere.example"}).status_code == 403
