"""Benchmarks Demur against comparable tools. Requires the `bench` extra and an otherwise idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import delivery, echo_study, load, networks, radiographs, records, throughput, validation
from demur.inference.cores import count_available_cores

BENCHMARKS = {
    "radiographs": radiographs.main,
    "throughput": throughput.main,
    "network": networks.measure_inference,
    "training": networks.measure_training,
    "echo": echo_study.main,
    "panecho": echo_study.measure_panecho,
    "records": records.main,
    "load": load.main,
    "validation": validation.main,
    "delivery": delivery.main,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(BENCHMARKS)}; by default, all")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--f32", action="store_true", help="switch Demur's faster precisions off")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(BENCHMARKS):
    parser.error(f"no such part: {', '.join(unknown)}")

os.environ |= {"DEMUR_DEVICE": arguments.device, "DEMUR_F32": str(arguments.f32)}
torch.set_num_threads(count_available_cores())
print(f"{count_available_cores()} cores, on {arguments.device}")
for name in arguments.parts or BENCHMARKS:
    with tempfile.TemporaryDirectory() as directory:
        BENCHMARKS[name](Path(directory), arguments.device)
