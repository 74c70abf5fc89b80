"""Helpers that run the real `demur` and `demur-train` commands."""

import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from demur_training.cli.main import app as training_app
from tests.programs import ROOT, wait_until

BIN = Path(sys.executable).parent
RESAMPLES = 20  # of the bootstrap, in the reports that tests write


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def run_server(*options, programs=BIN, ca_file=None, command_prefix=(), **popen_options):
    """Start `demur serve` and yield an HTTP client with `process` and `log()`, which returns the server output.

    `ca_file` is the CA certificate for a TLS server. `command_prefix` is a wrapper command, such as strace.
    """
    port = find_free_port()
    url = f"http{'s' if ca_file else ''}://127.0.0.1:{port}"
    verify = ssl.create_default_context(cafile=ca_file)
    command = [*command_prefix, programs / "demur", "serve", "--port", str(port), *map(str, options)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, **{"stdout": log, "stderr": log} | popen_options) as process,
        httpx.Client(base_url=url, verify=verify, timeout=120, trust_env=False) as client,
    ):
        client.log = Path(log.name).read_text
        client.process = process
        try:
            wait_until(lambda: process.poll() is not None or client.get("/readyz"), client.log)
            assert process.poll() is None, client.log()
            yield client
        finally:
            process.terminate()


def build_environment(*, faults=False, **settings):
    """Return os.environ with DEMUR_* `settings`. `faults` enables decoder fault injection (see tests/faults)."""
    overrides = {f"DEMUR_{name.upper()}": str(value) for name, value in settings.items()}
    if faults:
        overrides["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/faults"), os.getenv("PYTHONPATH")]))
    return os.environ | overrides


def list_decoder_processes(client):
    return psutil.Process(client.process.pid).children()


def get_metric_values(client, name, **labels):
    """Return the values of the series named `name` whose labels include `labels`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def read_audit_entries(client):
    """Return the parsed audit lines of the server's log."""
    return [json.loads(line) for line in client.log().splitlines() if line.startswith("{") and line.endswith("}")]


def begin_upload(client, length, sent=b"", **headers):
    """Start a POST /predict that declares `length` bytes, send only `sent`, and return the connection."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/predict", sent, {"Content-Length": str(length), **headers})
    return closing(connection)


def read_response(connection):
    with connection.getresponse() as response:
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def run_demur(*arguments, **options):
    return subprocess.run([BIN / "demur", *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def run_demur_train(*arguments, succeeds=True):
    """Run `demur-train` in this process, to avoid importing torch again, and return its output."""
    result = CliRunner().invoke(training_app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.output
