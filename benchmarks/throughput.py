"""Radiographs per second of the server, LitServe and `demur predict`. Also start-up time and memory."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from benchmarks.files import make_typical_radiographs
from benchmarks.timing import (
    encode_multipart,
    measure_memory_mb,
    measure_seconds,
    post_successfully,
    sample_in_background,
)
from demur.inference.cores import count_available_cores
from tests.programs import wait_until
from tests.servers import BIN, find_free_port, run_server

CLIENT_COUNT = 16
REQUEST_COUNT = 144
FILE_COUNT = 1000


def measure_throughput(port, files):
    def send(count):
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            list(
                clients.map(
                    lambda index: post_successfully(port, *encode_multipart(files[index % len(files)])), range(count)
                )
            )

    send(3 * CLIENT_COUNT)
    count = REQUEST_COUNT // min(2, len(files))
    return count / measure_seconds(lambda: send(count))


@contextmanager
def run_litserve(device, workers):
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.peers.litserve_server", str(port), device, str(workers)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success)
            yield port
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def main(directory, device):
    files = list(make_typical_radiographs().values())
    mixes = {"uncompressed": files[:1], "lossless JPEG": files[1:2], f"all {len(files)}": files}

    def measure_and_print(name, port):
        rates = [measure_throughput(port, mix) for mix in mixes.values()]
        print(f"  {name:<24}" + "".join(f"{rate:16.1f}" for rate in rates), flush=True)
        return rates

    print(f"\nRadiographs a second, {CLIENT_COUNT} clients\n  {'':<24}" + "".join(f"{mix:>16}" for mix in mixes))
    for workers in sorted({1, count_available_cores()}):
        with run_litserve(device, workers) as port:
            measure_and_print(f"LitServe, workers: {workers}", port)
    start = time.perf_counter()
    with run_server() as client:
        ready_s = time.perf_counter() - start
        idle_mb = measure_memory_mb(client.process.pid)
        server_rate = measure_and_print("Demur", client.base_url.port)[0]
        print(f"  Demur is ready in {ready_s:.1f} s, and takes {idle_mb:.0f} MB idle", end="")
        print(f", {measure_memory_mb(client.process.pid):.0f} MB after this load")

    # Moving the instance UID to another tag stops the hard links from being skipped as duplicates.
    (directory / "0.dcm").write_bytes(files[0].replace(b"\x08\x00\x18\x00UI", b"\x08\x00\x17\x00UI", 1))
    for index in range(1, FILE_COUNT):
        (directory / f"{index}.dcm").hardlink_to(directory / "0.dcm")
    start = time.perf_counter()
    process = subprocess.Popen([BIN / "demur", "predict", directory, "--csv"], stdout=subprocess.PIPE)
    with sample_in_background(lambda: measure_memory_mb(process.pid), every_s=1) as memory:
        assert process.communicate()[0].count(b"cardiomegaly") == FILE_COUNT
    rate = FILE_COUNT / (time.perf_counter() - start)
    print(f"  demur predict, {FILE_COUNT} uncompressed files: {rate:.1f}, or {rate / server_rate:.0%} of the server's")
    print(f"  Its memory: {memory[len(memory) // 4]:.0f} MB a quarter of the way, {max(memory):.0f} MB at most")
