"""Overloads the server with many clients, large uploads and input above the limits."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np

from benchmarks.files import make_enlarged_radiograph
from benchmarks.timing import (
    encode_multipart,
    measure_memory_mb,
    measure_seconds,
    post,
    post_successfully,
    sample_in_background,
)
from tests.oversized import OVERSIZED
from tests.samples import load_chest_pixels, make_cine, make_cine_frames, make_dicom
from tests.servers import run_server

CLIENT_COUNT = 200
REQUEST_COUNT = 5000


def main(directory, device):
    with run_server() as client:
        port = client.base_url.port
        pid = client.process.pid
        for retry_after_s in (1, 0):
            run_many_clients(port, pid, retry_after_s)
        run_large_uploads(port, pid)
        files = [make() for make in OVERSIZED.values()]
        assert {post(port, file)[0] for file in files} == {413}
        slowest = max(measure_seconds(lambda file=file: post(port, file)) for file in files)
        print(f"  {len(files)} kinds of input above a limit: the slowest rejection took {slowest:.2f} s")


def probe(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        return measure_seconds(lambda: (connection.request("GET", "/healthz"), connection.getresponse().read()))


def print_probes(probes):
    quantiles_ms = 1000 * np.quantile(probes, [0.5, 0.9, 0.99, 1])
    print("  /healthz, ms: median {:.0f}, 90th percentile {:.0f}, 99th {:.0f}, at most {:.0f}".format(*quantiles_ms))


def run_many_clients(port, pid, retry_after_s):
    """Send concurrent requests with unique study UIDs, and count the responses that carry the same UID."""
    template = make_dicom(load_chest_pixels(), StudyInstanceUID="1.2.99999999")
    statuses = []

    def post_until_admitted(index):
        uid = f"1.2.{10**7 + index}"
        while True:
            status, answer = post(port, template.replace(b"1.2.99999999", uid.encode()))
            statuses.append(status)
            if status != 429:
                return status == 200 and answer["results"][0]["study_uid"] == uid
            time.sleep(retry_after_s)

    with (
        multiprocessing.Pool(1) as prober,  # a separate process, so client threads do not delay it
        sample_in_background(lambda: prober.apply(probe, [port]), 0.05) as probes,
        sample_in_background(lambda: measure_memory_mb(pid), 1) as memory,
        ThreadPoolExecutor(CLIENT_COUNT) as clients,
    ):
        matching_count = sum(clients.map(post_until_admitted, range(REQUEST_COUNT)))
    print(f"\n{CLIENT_COUNT} clients that retry a 429 after {retry_after_s} s")
    print(f"  Statuses {dict(Counter(statuses))}; {matching_count} of {REQUEST_COUNT} responses matched their request")
    print_probes(probes)
    print("  Memory in each fifth of the run, MB:", *(f"{max(part):.0f}" for part in np.array_split(memory, 5)))


def run_large_uploads(port, pid):
    radiograph = make_dicom(make_enlarged_radiograph(5500, 5500), BitsStored=12)
    frames = np.kron(make_cine_frames()[:28], np.ones((2, 2), np.uint8))
    clip = make_cine(frames, StudyInstanceUID="1.2.3", PatientID="1")
    exam = encode_multipart(*[clip] * 150)
    uploads = {
        "one 60 MB radiograph": [(radiograph,)],
        "eight of them at once": [(radiograph,)] * 8,
        f"an exam of 150 clips, {sum(map(len, exam[0])) / 1e6:.0f} MB": [exam],
        "two such exams at once": [exam] * 2,
    }
    for name, requests in uploads.items():
        with (
            sample_in_background(lambda: measure_memory_mb(pid), 0.05) as memory,
            ThreadPoolExecutor(len(requests)) as clients,
        ):
            elapsed_s = measure_seconds(
                lambda requests=requests: list(clients.map(lambda request: post_successfully(port, *request), requests))
            )
        print(f"  {name}: {elapsed_s:.1f} s, at most {max(memory):.0f} MB", flush=True)
