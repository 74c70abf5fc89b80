"""`Client` across forks, and its retry deadline."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from demur import Client, RequestError
from tests.samples import load_chest_pixels, make_dicom

FORKING_PROGRAM = """
import os, sys
from demur import Client

client = Client(sys.argv[1], retry_for_s=0, timeout_s=60)
paths = sys.argv[2:]
client.predict(paths[0])  # leaves an idle connection for the children to inherit
pids = []
for path in paths:
    if pid := os.fork():
        pids.append(pid)
    else:
        files = {client.predict(path).results[0].files[0] for _ in range(2)}
        client.close()
        os._exit(files != {path})
assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(paths)
assert client.predict(paths[1]).results[0].files == [paths[1]]
"""


@contextmanager
def run_busy_server(delay_s=0, retry_after="0"):
    """Answer every POST with 503 after `delay_s`. Yields the URL and the list of request paths."""
    requests = []

    class BusyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            while self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                pass
            requests.append(self.path)
            time.sleep(delay_s)
            self.send_response_only(503)
            self.send_header("Retry-After", retry_after)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), BusyHandler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}", requests
        finally:
            listener.shutdown()


def test_forked_processes_receive_their_own_results(server, tmp_path):
    paths = [tmp_path / f"{index}.dcm" for index in range(4)]
    for path in paths:
        path.write_bytes(make_dicom(load_chest_pixels()))
    subprocess.run([sys.executable, "-c", FORKING_PROGRAM, str(server.base_url), *paths], check=True, timeout=180)


def test_time_spent_in_requests_counts_against_the_retry_deadline():
    with run_busy_server(delay_s=1) as (url, requests), Client(url, retry_for_s=1) as client:
        with pytest.raises(RequestError):
            client.predict(b"data")
        assert len(requests) == 1


def test_asctime_retry_after_is_gmt(monkeypatch):
    in_one_hour = time.asctime(time.gmtime(time.time() + 3600))
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")  # as local time, the date would be in the past
            time.tzset()
            with run_busy_server(retry_after=in_one_hour) as (url, requests), Client(url, retry_for_s=5) as client:
                with pytest.raises(RequestError):
                    client.predict(b"data")
                assert len(requests) == 1
    finally:
        time.tzset()
