import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

from tests.samples import FINDINGS, read_public_file
from tests.servers import find_free_port, get_metric_values, run_server

ROOT = Path(__file__).parents[1]


def test_the_wheel_serves_and_simulates_outside_the_checkout_without_torch(tmp_path):
    venv.create(tmp_path / "venv")
    bin_directory = tmp_path / "venv" / "bin"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "--python", bin_directory / "python", "install", "--no-compile", wheel], check=True)

    subprocess.run(
        [bin_directory / "demur-train", "simulate-echo", "--out", "echo", "--studies", "1"], cwd=tmp_path, check=True
    )
    training = subprocess.run(
        [bin_directory / "demur-train", "echo", "echo", "--out", "x"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "`train` extra" in training.stderr
    with run_server(programs=bin_directory, cwd=tmp_path) as client:
        body = client.post("/predict", content=read_public_file("RG1_J2KI.dcm")).json()
        assert list(body["results"][0]["findings"]) == FINDINGS
        assert [sum(get_metric_values(client, "demur_decisions_total", finding=name)) for name in FINDINGS] == [
            1
        ] * len(FINDINGS)


def test_the_demo_shows_a_radiograph_and_a_study_and_stops_on_ctrl_c():
    environment = os.environ | {"DEMUR_PORT": str(find_free_port()), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, ROOT / "scripts/demo.py"], env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        output = ""
        for line in demo.stdout:
            output += line
            if line.startswith("Serving"):
                demo.send_signal(signal.SIGINT)
    assert all(finding in output for finding in [*FINDINGS, "aortic_stenosis"])
    assert demo.returncode == 0
