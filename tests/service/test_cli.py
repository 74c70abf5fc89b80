import csv
import io
import os
import subprocess
import sys

from tests.samples import FINDINGS, encode_image, load_chest_pixels
from tests.servers import run_demur


def test_the_table_shows_each_verdict_and_each_skipped_file(tmp_path):
    (tmp_path / "[red]pa.png").write_bytes(encode_image(load_chest_pixels()))
    (tmp_path / "notes.txt").write_text("hello")
    printed = run_demur("predict", tmp_path).stdout
    assert all(word in printed for word in [*FINDINGS, "[red]pa.png", "notes.txt: The file is not DICOM"])


def test_a_file_name_stays_text_in_csv(tmp_path):
    (tmp_path / "=1+1.png").write_bytes(encode_image(load_chest_pixels()))
    rows = list(csv.DictReader(io.StringIO(run_demur("predict", "=1+1.png", "--csv", cwd=tmp_path).stdout)))
    assert {row["files"] for row in rows} == {"'=1+1.png"}
    assert [row["finding"] for row in (*rows[: len(FINDINGS)], rows[-1])] == [*FINDINGS, "triage"]


def test_unreadable_input_fails_with_its_cause(tmp_path):
    (tmp_path / "cut.png").write_bytes(encode_image(load_chest_pixels())[:9000])
    process = run_demur("predict", tmp_path / "cut.png", "--json")
    assert (process.returncode, process.stdout) == (1, "")
    assert "incomplete" in process.stderr
    assert "Traceback" not in process.stderr


def test_cuda_without_a_gpu_stops_at_start_up():
    process = run_demur("serve", env=os.environ | {"DEMUR_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 1
    assert "gpu" in process.stderr.lower()


def test_a_wrong_setting_is_named():
    assert "DEMUR_PORT" in run_demur("serve", env=os.environ | {"DEMUR_PORT": "eighty"}).stderr


def test_predicting_loads_neither_torch_nor_telemetry_and_opens_no_connection(tmp_path):
    (tmp_path / "pa.png").write_bytes(encode_image(load_chest_pixels()))
    program = """
import os, sys
connections = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and connections.append(event))
from demur import Predictor
Predictor().predict("pa.png")
loaded = [name for name, module in sys.modules.items() if module and name.startswith(("torch", "openvino_telemetry"))]
print(loaded, connections, os.environ["ORT_DISABLE_TELEMETRY"], os.environ["HF_HUB_DISABLE_TELEMETRY"])
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout == "[] [] 1 1\n", process.stderr
