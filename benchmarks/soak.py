"""Mixed traffic from many clients, with abandoned uploads and killed decoders. It fails on any violation.

python -m benchmarks.soak [--minutes 20] [--clients 100]
"""

import argparse
import json
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

import numpy as np
import psutil
from pydicom import uid

from benchmarks.files import make_enlarged_radiograph
from benchmarks.load import print_probes, probe
from benchmarks.timing import encode_multipart, measure_memory_mb, sample_in_background
from tests.oversized import OVERSIZED
from tests.programs import wait_until
from tests.samples import encode_image, encode_jpeg, load_chest_pixels, make_dicom, make_simulated_clip, make_zip
from tests.servers import get_metric_values, list_decoder_processes, run_server

PLACEHOLDER_UID = b"1.2.999999999999"  # each request replaces it with a unique UID
KILL_EVERY_S = 10
MAX_HEALTHZ_MS = 100  # at the 99th percentile
MAX_MEMORY_GROWTH = 1.1  # from the second quarter of the run to the last
TIMEOUT_S = 300


@dataclass
class Case:
    kind: str
    body: bytes
    content_type: str = "application/octet-stream"
    expected: tuple[int, bytes] | None = None  # the idle server's status and response body


def build_cases():
    study = {"StudyInstanceUID": PLACEHOLDER_UID.decode()}
    images = [load_chest_pixels()[4 * top :] for top in range(9)]
    radiographs = [
        *(make_dicom(image, **study) for image in images[:3]),
        *(make_dicom(image, uid.JPEGBaseline8Bit, encode_jpeg, **study) for image in images[3:6]),
        *(encode_image(image) for image in images[6:]),
        make_dicom(make_enlarged_radiograph(2500, 2048), BitsStored=12, **study),
    ]
    clips = [[make_simulated_clip(severity=grade / 2, seed=seed, **study) for seed in range(3)] for grade in range(3)]
    forms = [encode_multipart(*exam) for exam in (*clips, [*clips[0][:2], clips[0][2][:9000], radiographs[0]])]
    invalid_files = [
        b"no image",
        radiographs[0][:5000],
        make_dicom(load_chest_pixels(), Modality="CT"),
        OVERSIZED["DICOM pixels"](),
    ]
    return [
        *(Case("radiograph", body) for body in radiographs),
        *(Case("exam", b"".join(pieces), content_type) for pieces, content_type in forms),
        Case("exam", make_zip({f"{index}.dcm": clip for index, clip in enumerate(clips[1])})),
        *(Case("bad file", body) for body in invalid_files),
    ]


def send(connection, case, body, length=None):
    headers = {"Content-Type": case.content_type, "Content-Length": str(length or len(body))}
    connection.request("POST", "/predict?views=parasternal", body, headers)


def request_prediction(connection, case, body):
    send(connection, case, body)
    with connection.getresponse() as response:
        return response.status, response.read(), response.headers


def run_client(index, port, cases, stop_event):
    """Send requests until stopped and count their outcomes. Odd clients reuse their connection and retry at once."""
    rng = random.Random(index)
    outcomes = Counter()
    retries_at_once = index % 2
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        while not stop_event.is_set():
            case = rng.choice(cases)
            study_uid = b"1.2.%d" % rng.randrange(10**11, 10**12) if PLACEHOLDER_UID in case.body else PLACEHOLDER_UID
            body = case.body.replace(PLACEHOLDER_UID, study_uid)
            wait_s = 0
            try:
                if rng.random() < 0.05:
                    send(connection, case, body[: rng.choice([len(body) // 2, len(body)])], len(body))
                    stop_event.wait(rng.random())
                    outcome = "abandoned"
                else:
                    status, answer, headers = request_prediction(connection, case, body)
                    if status in (429, 503):
                        outcome = f"refused with {status}"
                        wait_s = 0 if retries_at_once else int(headers["retry-after"])
                    elif (status, answer) == (case.expected[0], case.expected[1].replace(PLACEHOLDER_UID, study_uid)):
                        outcome = f"right, {case.kind}"
                    else:
                        outcome = f"WRONG, {case.kind}, {status} {json.loads(answer).get('code', '')}"
            except (OSError, HTTPException) as error:
                outcome = f"WRONG, {type(error).__name__}"
            outcomes[outcome] += 1
            if not retries_at_once or not outcome.startswith(("right", "refused")):
                connection.close()
            stop_event.wait(wait_s)
    return outcomes


def kill_random_decoder(server):
    with suppress(psutil.Error, IndexError):  # the decoder has just been replaced
        random.choice(list_decoder_processes(server)).kill()


def count_idle_handles(server):
    """Wait until the server is idle, and return its open file count without the decoder sockets."""
    wait_until(
        lambda: (
            get_metric_values(server, "demur_queue_depth") == get_metric_values(server, "demur_bytes_in_flight") == [0]
        )
    )
    time.sleep(3)
    return psutil.Process(server.process.pid).num_fds() - len(list_decoder_processes(server))


def run_soak(minutes, clients):
    """Run the soak test and return the list of violations."""
    cases = build_cases()
    stop_event = threading.Event()
    # The prober is a separate process, so the client threads do not delay it.
    with multiprocessing.Pool(1) as prober, run_server() as server:
        port = server.base_url.port
        pid = server.process.pid
        with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
            for case in cases:
                case.expected = request_prediction(connection, case, case.body)[:2]
                assert (case.expected[0] == 200) == (case.kind != "bad file"), case.expected
        handles = [count_idle_handles(server)]
        with (
            ThreadPoolExecutor(clients) as pool,
            sample_in_background(lambda: prober.apply(probe, [port]), 0.1) as probes,
            sample_in_background(lambda: measure_memory_mb(pid), 1) as memory,
            sample_in_background(lambda: kill_random_decoder(server), KILL_EVERY_S) as kills,
        ):
            futures = [pool.submit(run_client, index, port, cases, stop_event) for index in range(clients)]
            try:
                time.sleep(60 * minutes)
            finally:
                stop_event.set()
        outcomes = sum((future.result() for future in futures), Counter())
        handles.append(count_idle_handles(server))
        (failures,) = get_metric_values(server, "demur_requests_total", code="internal_error")

    quarters = [max(part) for part in np.array_split(memory, 4)]
    print(f"{clients} clients for {minutes:g} minutes; {len(kills)} decoders killed")
    print(*(f"  {count:7} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print_probes(probes)
    print("  Peak memory in each quarter, MB:", *(f"{peak_mb:.0f}" for peak_mb in quarters))
    print("  Open files when idle, before and after:", *handles)
    checks = {
        "a wrong answer or a reset": any(outcome.startswith("WRONG") for outcome in outcomes),
        "a kind of request was never answered": not all(outcomes[f"right, {case.kind}"] for case in cases),
        "a 500": failures > 0,
        "more 503s than killed decoders": outcomes["refused with 503"] > len(kills),
        "a slow /healthz": 1000 * np.quantile(probes, 0.99) > MAX_HEALTHZ_MS,
        "memory grew": quarters[3] > MAX_MEMORY_GROWTH * quarters[1],
        "open files grew": handles[1] > handles[0],
    }
    return [violation for violation, happened in checks.items() if happened]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=100)
    violations = run_soak(**vars(parser.parse_args()))
    print("FAILED: " + "; ".join(violations) if violations else "Passed")
    sys.exit(bool(violations))
