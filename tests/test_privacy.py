"""Privacy checks with strace, which sees every file and socket that a process opens, even in native code."""

import os
import re
import subprocess

import numpy as np

from demur.bundles.loading import get_shipped_models_directory
from tests.programs import find_program, wait_until
from tests.samples import (
    encode_image,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    make_zip,
)
from tests.servers import BIN, read_audit_entries, run_server
from tests.training.chest_dataset import write_chest_dataset

PATIENT_NAME = "Planted^Patient"
PATIENT_ID = "PLANTED-4711"
FILE_NAME = "planted-file"


def build_strace_command(trace):
    calls = "connect,bind,sendto,sendmsg,sendmmsg,open,openat,creat"
    return [find_program("strace"), "--daemonize", "--follow-forks", "--seccomp-bpf", f"--trace={calls}", "-o", trace]


def find_outgoing_calls(trace):
    return re.findall(r"(?:connect|sendto|sendm+sg)\(.*AF_INET.*", trace.read_text())


def test_service_leaks_no_patient_data_and_opens_no_connection(tmp_path):
    patient = {
        "PatientName": PATIENT_NAME,
        "PatientID": PATIENT_ID,
        "StudyInstanceUID": "1.2.4711",
        "SeriesInstanceUID": "1.2",
    }
    large = make_dicom(
        np.kron(load_chest_pixels(), np.ones((4, 4), np.uint8)), **patient
    )  # frameworks spool parts of this size
    files = [
        large,
        large[:5000],
        make_cine(make_cine_frames(), **patient),
        encode_video(make_cine_frames(), tmp_path / "clip.mp4"),
        make_dicom(load_chest_pixels(), Modality=PATIENT_ID[:7], **patient),
        make_dicom(load_chest_pixels(), Rows=9, **patient),
        make_zip(
            {
                f"{FILE_NAME}/{PATIENT_ID}.png": encode_image(load_chest_pixels()),
                f"{FILE_NAME}.zip": make_zip({PATIENT_NAME: PATIENT_NAME}),
            }
        ),
    ]
    trace = tmp_path / "trace"
    with run_server(
        command_prefix=build_strace_command(trace), env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    ) as client:
        responses = [
            client.post("/predict?previews=1&heat_maps=1", files=[("file", (FILE_NAME, file)) for file in files]),
            client.post(
                "/predict", content=large, headers={"accept": "application/dicom", "x-request-id": PATIENT_NAME}
            ),
            client.post(f"/predict?tau={PATIENT_ID}", content=large),
            client.get(f"/{PATIENT_ID}"),
        ]
        wait_until(lambda: len(read_audit_entries(client)) >= 3)
        observable_text = client.log() + client.get("/metrics").text

    assert [response.status_code for response in responses] == [200, 200, 422, 404]
    assert FILE_NAME in responses[0].text
    assert PATIENT_ID.encode() in responses[1].content
    assert not re.search(r"planted|1\.2\.4711", observable_text, re.IGNORECASE)
    assert re.search(r"bind\(.*AF_INET", trace.read_text())
    assert find_outgoing_calls(trace) == []
    written = set(re.findall(r'"([^"]*)", [^,)]*O_(?:WRONLY|RDWR)', trace.read_text()))
    # The threading library probes for shared memory with a temporary semaphore.
    assert {path for path in written if not path.startswith("/dev/shm/sem.")} == {"/dev/null"}


def test_training_from_local_weights_opens_no_connection(tmp_path):
    for seed, name in enumerate(("data", "site")):
        (tmp_path / name).mkdir()
        write_chest_dataset(tmp_path / name, 12, seed)
    trace = tmp_path / "trace"
    initial_bundle = get_shipped_models_directory() / "chest"
    options = ["--init", initial_bundle, "--out", tmp_path / "out", "--size", "64", "--epochs", "1"]
    options += ["--calibrate-on", tmp_path / "site"]
    subprocess.run(
        [*build_strace_command(trace), BIN / "demur-train", "chest", tmp_path / "data", *options], check=True
    )
    assert "model.onnx" in trace.read_text()
    assert find_outgoing_calls(trace) == []
