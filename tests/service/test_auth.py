import hashlib

import httpx
import pytest
import trustme

from demur import DemurError
from demur.settings import read_settings
from tests.programs import wait_until
from tests.samples import encode_image, load_chest_pixels
from tests.servers import (
    begin_upload,
    build_environment,
    find_free_port,
    read_audit_entries,
    read_response,
    run_demur,
    run_server,
)


def test_every_configured_key_is_accepted_and_checked_before_the_body(tmp_path):
    (tmp_path / "keys").write_bytes("\ufeff# rotated in May\r\nthird-key\r\n\r\n".encode())
    with run_server(
        "--api-keys-file", tmp_path / "keys", env=build_environment(api_keys="first-key, second-key")
    ) as client:
        for headers in ({"X-API-Key": "first-key"}, {"X-API-Key": "second-key"}, {"Authorization": "bearer third-key"}):
            assert (
                client.post("/predict", content=encode_image(load_chest_pixels()), headers=headers).status_code == 200
            )
        for invalid_key in ("", "first", "May", "first-key, second-key", "cl\xe9".encode("latin-1")):
            assert (
                client.post("/predict", content=b"x", headers={"X-API-Key": invalid_key}).json()["code"]
                == "unauthorized"
            )
        with begin_upload(client, 1_000_000) as connection:
            assert read_response(connection).headers["www-authenticate"] == "Bearer"
        statuses = [client.get(route).status_code for route in ("/models", "/healthz", "/metrics", "/docs")]
        assert statuses == [401, 200, 401, 200]
        assert wait_until(lambda: read_audit_entries(client))[0]["key"] == hashlib.sha256(b"first-key").hexdigest()[:8]
        assert "-key" not in client.log()


def test_metrics_require_a_key_except_on_the_metrics_port():
    port = find_free_port()
    key = {"X-API-Key": "key"}
    with (
        run_server(env=build_environment(api_keys="key", metrics_port=port)) as client,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as scraper,
    ):
        assert client.get("/metrics").json()["code"] == "unauthorized"
        assert "demur_decisions_total" in client.get("/metrics", headers=key).text
        assert "demur_decisions_total" in scraper.get("/metrics").text
        assert scraper.post("/predict", content=encode_image(load_chest_pixels()), headers=key).status_code == 404
        assert scraper.get("/metrics", headers={"Host": "elsewhere.example"}).status_code == 403
        site_headers = {"Host": "demur.example", "Origin": "https://viewer.example"}
        assert client.get("/models", headers=key | site_headers).status_code == 200
        assert f"cannot listen on port {port}" in run_demur("serve", "--port", port).stderr


def test_a_metrics_key_is_required_on_the_metrics_port_and_valid_nowhere_else():
    port = find_free_port()
    headers = {"Authorization": "Bearer scraper"}
    with (
        run_server(
            "--models", "echo", env=build_environment(api_keys="key", metrics_port=port, metrics_keys="scraper")
        ) as api,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as scraper,
    ):
        assert scraper.get("/metrics").status_code == 401
        assert "demur_decisions_total" in scraper.get("/metrics", headers=headers).text
        assert api.get("/models", headers=headers).status_code == 401


@pytest.fixture(scope="module")
def proxied_server():
    with run_server(
        env=build_environment(allow_no_key=True, allowed_hosts="demur, Demur.Example,other.example:8443")
    ) as client:
        yield client


@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("localhost:8000", None, True),
        ("LOCALHOST.", None, True),
        ("192.0.2.7:8000", "http://192.0.2.7:8000", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("demur:8000", None, True),
        ("demur.example", "https://demur.example", True),
        ("127.0.0.1:8000", "https://demur.example", True),  # a proxy that sends its own Host
        ("other.example", "https://other.example:8443", True),  # one that drops the port
        ("elsewhere.example:8000", None, False),
        ("elsewhere.example:8000", "http://elsewhere.example:8000", False),
        ("localhost.elsewhere.example", None, False),
        ("127.0.0.1.elsewhere.example", None, False),
        ("127.0.0.1:8000", "https://elsewhere.example", False),
        ("127.0.0.1:8000", "http://192.0.2.7:8000", False),
        ("localhost:8000", "http://localhost:3000", False),
        ("demur.example", "https://demur.example:3000", False),
        ("localhost:8000", "null", False),
    ],
)
def test_without_keys_only_allowed_hosts_and_origins_are_served(proxied_server, host, origin, allowed):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    response = proxied_server.post("/predict", content=b"no image", headers=headers)
    assert (response.status_code, response.json()["code"]) == (
        (415, "unsupported_format") if allowed else (403, "forbidden")
    )
    statuses = [
        proxied_server.get(path, headers=headers).status_code for path in ("/", "/metrics", "/healthz", "/readyz")
    ]
    assert statuses == [200 if allowed else 403] * 2 + [200] * 2


@pytest.mark.parametrize("hosts", ["*", "https://demur.example"])
def test_invalid_allowed_host_is_an_error(hosts):
    with pytest.raises(DemurError, match="DEMUR_ALLOWED_HOSTS"):
        read_settings(allowed_hosts=hosts)


def test_non_loopback_address_requires_a_key():
    process = run_demur("serve", "--host", "0.0.0.0")
    assert (process.returncode, "DEMUR_ALLOW_NO_KEY" in process.stderr) == (1, True)


@pytest.mark.parametrize("content", [b"", b"\n# none yet\n", b"two words", "key".encode("utf-16")])
def test_key_file_without_a_valid_key_is_an_error(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(DemurError, match="must hold keys"):
        read_settings(api_keys_file=tmp_path / "keys").read_keys()


def test_tls_serves_https_and_rejects_a_mismatched_key(tmp_path):
    authority = trustme.CA()
    (trusted, cert, key) = (tmp_path / name for name in ("ca", "cert", "key"))
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    with run_server("--tls-cert", cert, "--tls-key", key, ca_file=trusted) as client:
        assert client.post("/predict", content=encode_image(load_chest_pixels())).url.scheme == "https"
    assert "matching" in run_demur("serve", "--tls-cert", trusted, "--tls-key", key).stderr
