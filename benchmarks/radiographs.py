"""Times one radiograph from file to verdict through each interface, against in-process torchxrayvision."""

import subprocess
import sys
import warnings
from functools import partial
from statistics import geometric_mean, median

from benchmarks.files import make_enlarged_radiograph, make_typical_radiographs
from benchmarks.peers.torchxrayvision_reader import make_reader
from benchmarks.timing import post_successfully, print_timings, time_interleaved
from demur.settings import read_settings
from tests.samples import encode_image, make_dicom
from tests.servers import BIN, read_audit_entries, run_server


def main(directory, device):
    warnings.filterwarnings("ignore", module="torchxrayvision")
    peer = make_reader(device)
    predictor = read_settings().create_predictor()
    typical_files = make_typical_radiographs()
    extreme_files = {
        "512x512 PNG": encode_image((make_enlarged_radiograph(512, 512) >> 4).astype("uint8")),
        "5500x5500 uncompressed": make_dicom(make_enlarged_radiograph(5500, 5500), BitsStored=12),
    }
    path = directory / "radiograph"
    ratios = {}
    print(f"\nOne radiograph, in ms ({predictor.tasks[0].engine.precision})")
    print(f"  {'':<30}{'peer':>7}{'HTTP':>7}{'':>7}{'Python':>7}{'':>7}{'decoding':>10}{'network':>9}")
    with run_server() as client:
        for name, data in (typical_files | extreme_files).items():
            path.write_bytes(data)
            calls = (
                partial(peer, path),
                partial(post_successfully, client.base_url.port, data),
                partial(predictor.predict, path),
            )
            peer_ms, http_ms, python_ms = (
                1000 * seconds for seconds in time_interleaved(dict(enumerate(calls)), rounds=4, calls=4).values()
            )
            ratios[name] = peer_ms / http_ms
            stages = {
                key: median(line["ms"][key] for line in read_audit_entries(client)[-9:])
                for key in ("decoding", "inference")
            }
            print(
                f"  {name:<30}{peer_ms:7.0f}{http_ms:7.0f}{peer_ms / http_ms:6.1f}x"
                f"{python_ms:7.0f}{peer_ms / python_ms:6.1f}x"
                f"{stages['decoding']:10.0f}{stages['inference']:9.0f}",
                flush=True,
            )
    mean_ratio = geometric_mean(ratios[name] for name in typical_files)
    print(f"  HTTP, geometric mean of the first {len(typical_files)}: {mean_ratio:.2f}x")

    path.write_bytes(next(iter(typical_files.values())))
    commands = {
        "a torchxrayvision script": [sys.executable, "-m", make_reader.__module__, path, device],
        "demur predict": [BIN / "demur", "predict", path],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    print_timings(
        "From a new process",
        time_interleaved({name: partial(run, command) for name, command in commands.items()}, 1, 3),
    )
