"""Shared benchmark tools: interleaved timing, a lightweight HTTP client and memory sampling."""

import json
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from threading import Event

import psutil


def measure_seconds(call):
    """Run `call` and return its duration in seconds."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_interleaved(implementations, rounds, calls):
    """Return each implementation's median seconds. Rounds are interleaved, so load changes affect all equally."""
    times = {name: [] for name in implementations}
    for _ in range(rounds):
        for name, call in implementations.items():
            call()
            times[name] += [measure_seconds(call) for _ in range(calls)]
    return {name: statistics.median(durations) for name, durations in times.items()}


def print_timings(title, medians):
    print(f"\n{title}")
    for name, median in medians.items():
        print(f"  {name:<52}{1000 * median:9.1f} ms{next(iter(medians.values())) / median:7.1f}x", flush=True)


def post(port, body, content_type="application/octet-stream"):
    """POST to /predict and return the status and parsed body. Uses http.client, as it shares the server's cores."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/predict", body, {"Content-Type": content_type})
        response = connection.getresponse()
        return response.status, json.load(response)


def post_successfully(*request):
    """Call `post`, assert status 200, and return the parsed body."""
    status, answer = post(*request)
    assert status == 200, answer
    return answer


def encode_multipart(*files):
    """Return a multipart body as a list of chunks, and its content type."""
    boundary = secrets.token_hex(16)
    part_header = f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n'.encode()
    chunks = [chunk for file in files for chunk in (part_header, file, b"\r\n")]
    return [*chunks, f"--{boundary}--\r\n".encode()], f"multipart/form-data; boundary={boundary}"


def measure_memory_mb(pid):
    """Return the resident memory of process `pid` and its descendants, in MB."""
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        total = sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    return total / 1e6


@contextmanager
def sample_in_background(probe, every_s=0.25):
    """Call `probe` every `every_s` seconds in a thread, and yield the list that collects its results."""
    samples = []
    stop_event = Event()

    def sample():
        while not stop_event.wait(every_s):
            samples.append(probe())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield samples
        finally:
            stop_event.set()
        sampler.result()
