"""Whether a decoder failure is attributed to the file, the host or Demur."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from demur.errors import RequestError
from demur.inference.job import Job
from demur.inputs.files import InputFile
from demur.processes import decoder_pool
from demur.processes.decoder_pool import DecoderPool
from demur.schemas.preprocessing import RadiographPreprocessing
from tests.programs import wait_until
from tests.samples import encode_image, load_chest_pixels, make_simulated_clip
from tests.servers import build_environment, list_decoder_processes, read_audit_entries, run_server


@pytest.fixture(scope="module")
def faulty_server():
    """A server whose decoders fail on files that end in a FAULT marker."""
    with run_server(env=build_environment(faults=True, decoding_timeout_s=2)) as client:
        yield client


def make_faulty_file(fault):
    return encode_image(load_chest_pixels()) + f"FAULT:{fault}".encode()


@pytest.mark.parametrize(("fault", "code"), [("crash", "unreadable_file"), ("hang", "decoding_timeout")])
def test_a_file_that_crashes_or_hangs_its_decoder_does_not_affect_other_files(faulty_server, fault, code):
    files = [("file", ("a/bad", make_faulty_file(fault))), ("file", ("b/good", encode_image(load_chest_pixels())))]
    body = faulty_server.post("/predict", files=files).json()
    assert [(entry["file"], entry["code"]) for entry in body["skipped"]] == [("a/bad", code)]
    assert [entry["files"] for entry in body["results"]] == [["b/good"]]


def test_a_study_gets_no_grade_when_one_of_its_clips_crashes_its_decoder(faulty_server):
    clips = [("file", make_simulated_clip(seed=seed, StudyInstanceUID="1.2.3")) for seed in range(3)]
    (complete,) = faulty_server.post("/predict?views=parasternal", files=clips).json()["results"]
    clips[1] = ("file", clips[1][1] + b"FAULT:crash")
    (partial,) = faulty_server.post("/predict?views=parasternal", files=clips).json()["results"]
    assert (complete["severity"], partial["severity"], partial["reason"]) == ("normal", "abstain", "incomplete_study")


@pytest.mark.parametrize("fault", ["kill", "crash"])
def test_a_file_is_retried_when_its_decoder_exits_once(faulty_server, fault, tmp_path):
    (trigger_path := tmp_path / "token").touch()
    response = faulty_server.post("/predict", content=make_faulty_file(f"{fault}:{trigger_path}"))
    assert not trigger_path.exists()
    assert response.json() == faulty_server.post("/predict", content=encode_image(load_chest_pixels())).json()


def test_decoders_that_keep_being_killed_give_503_for_the_whole_request(faulty_server):
    response = faulty_server.post(
        "/predict", files=[("file", encode_image(load_chest_pixels())), ("file", make_faulty_file("kill"))]
    )
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert int(response.headers["retry-after"]) > 0


def test_a_bug_in_a_decoder_is_a_500_whose_traceback_is_logged_without_its_message(faulty_server):
    response = faulty_server.post("/predict", content=make_faulty_file("bug"))
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    (type_name, *locations) = wait_until(lambda: read_audit_entries(faulty_server)[-1].get("failure"))
    assert (type_name, locations[-1].partition(":")[0]) == ("KeyError", "sitecustomize.py")
    assert "Planted" not in faulty_server.log() + response.text


def test_a_decoder_that_exits_while_idle_is_replaced(faulty_server):
    for decoder in list_decoder_processes(faulty_server):
        decoder.kill()
        wait_until(lambda: decoder.status() == psutil.STATUS_ZOMBIE)  # noqa: B023
    assert faulty_server.post("/predict", content=encode_image(load_chest_pixels())).status_code == 200


def decode_file(workers, file=None):
    file = file or InputFile.from_bytes("chest", encode_image(load_chest_pixels()))
    return workers.decode(file, 0, Job(), [RadiographPreprocessing(size=64)], 0)


def test_the_pool_is_unavailable_until_a_process_can_start_and_closing_stops_every_process(monkeypatch):
    def raise_blocking_error(*arguments, **options):
        raise BlockingIOError("Resource temporarily unavailable")

    initial_children = psutil.Process().children()
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", raise_blocking_error)
        workers = DecoderPool(2, 60)
        with pytest.raises(RequestError, match="could not start"):
            decode_file(workers)
    with ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(decode_file, [workers] * 2))) == 2
    assert len(psutil.Process().children()) == len(initial_children) + 2
    workers.close()
    assert psutil.Process().children() == initial_children
    with pytest.raises(RuntimeError, match="closed"):
        decode_file(workers)


@pytest.mark.parametrize(("size", "concurrency"), [(600_000_000, 1), (400_000_000, 2), (100_000_000, 4)])
def test_large_files_share_one_budget_among_the_decoders(monkeypatch, size, concurrency):
    barrier = threading.Barrier(concurrency)
    active_calls = []
    counts = []

    def decode(*arguments):
        active_calls.append(None)
        barrier.wait(60)
        time.sleep(0.02)
        counts.append(len(active_calls))
        active_calls.pop()

    monkeypatch.setattr(decoder_pool.DecoderProcess, "_restart_if_exited", lambda worker: None)
    monkeypatch.setattr(decoder_pool.DecoderProcess, "decode", decode)
    workers = DecoderPool(4, 60)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: decode_file(workers, InputFile("cine", size, None)), range(4)))
    assert max(counts) == concurrency
