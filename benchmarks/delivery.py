"""Times each output format, the client, batches, DICOMweb and the page.

`python -m benchmarks.delivery [FILES]` measures only a batch's memory, by default on 100,000 files.
`python -m benchmarks.delivery formats` times only the output formats.
"""

import secrets
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from pydicom import uid

from benchmarks.files import make_enlarged_radiograph
from benchmarks.timing import measure_memory_mb, measure_seconds, sample_in_background, time_interleaved
from demur import Client
from demur.exporters.writers import CSV, DICOM_PARTS, FHIR, JSON
from demur.settings import read_settings
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.deployment.test_pacs import Pacs
from tests.programs import find_program
from tests.servers import BIN, build_environment, run_server

REQUEST_FILE_COUNT = 60
DIRECTORY_FILE_COUNT = 200
LARGE_BATCH_FILE_COUNT = 5000
FRONTAL_FRACTION = 0.01  # the rest are rejected by their tags; 100,000 frontal files would take an hour


@cache
def _build_template(side_px, view):
    tags = make_study_tags(SOPInstanceUID=uid.generate_uid(None), StudyInstanceUID=uid.generate_uid(None))
    return make_study_radiograph(
        tags, make_enlarged_radiograph(side_px, side_px), BitsStored=12, ViewPosition=view
    ), tags


def write_radiograph(path, side_px=1024, view="PA"):
    """Write a DICOM radiograph with new study and instance UIDs, and return `path`."""
    data, tags = _build_template(side_px, view)
    for template_uid in (tags["SOPInstanceUID"], tags["StudyInstanceUID"]):
        data = data.replace(template_uid.encode(), f"{template_uid[:-20]}{secrets.randbelow(10**20):020}".encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def print_row(name, times_s):
    print(f"  {name:<44}" + "".join(f"{1000 * time_s:12,.0f}" for time_s in times_s), flush=True)


def print_heading(title, path_lists):
    print(f"\n{title + ', in ms. Files:':<46}" + "".join(f"{len(paths):12}" for paths in path_lists))


def time_output_formats(server, key, path_lists):
    def post(media_type, query, paths):
        files = [("file", (path.name, path.read_bytes())) for path in paths]
        server.post(f"/predict?{query}", files=files, headers={"accept": media_type}).raise_for_status()

    print_heading("One request", path_lists)
    with Client(str(server.base_url), key) as client, read_settings().create_predictor() as predictor:
        methods = {
            "HTTP, JSON": partial(post, JSON, ""),
            "HTTP, JSON, group=study": partial(post, JSON, "group=study"),
            "HTTP, CSV": partial(post, CSV, ""),
            "HTTP, FHIR": partial(post, FHIR, ""),
            "HTTP, DICOM reports": partial(post, DICOM_PARTS, ""),
            "HTTP, DICOM reports and summary captures": partial(post, DICOM_PARTS, "heat_maps=true"),
            "Client to a DataFrame": lambda paths: pd.DataFrame(client.predict(*paths).rows()),
            "Predictor to a DataFrame": lambda paths: pd.DataFrame(predictor.predict(*paths).rows()),
        }
        small, large = path_lists
        medians = time_interleaved(
            {name: partial(method, small) for name, method in methods.items()}, rounds=2, calls=3
        )
        times_s = {name: (medians[name], measure_seconds(partial(method, large))) for name, method in methods.items()}
    for name, row in times_s.items():
        print_row(name, row)
    ratios = np.divide(times_s["HTTP, DICOM reports"], times_s["HTTP, JSON"])
    print(f"  {'DICOM reports over JSON':<44}" + "".join(f"{ratio:11.2f}x" for ratio in ratios))


def time_dicomweb(server, key, path_lists, directory):
    def round_trip(paths):
        reported = pacs.log().count(": reported")
        pacs.stow(*(path.read_bytes() for path in paths)).raise_for_status()
        pacs.wait_for(": reported", reported + len(paths))
        for reported_study in pacs.rest.get("/dicom-web/studies", params={"ModalitiesInStudy": "SR"}).json():
            assert pacs.retrieve_reports(reported_study["0020000D"]["Value"][0])

    pacs = Pacs(directory)
    with pacs.running(f"{server.base_url}/predict", DEMUR_API_KEYS=key):
        print_row(
            "STOW-RS, 1 s to be stable, WADO-RS", [measure_seconds(partial(round_trip, paths)) for paths in path_lists]
        )


def time_page(server, key, path_lists):
    def unlock():
        page.goto(str(server.base_url))
        page.get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_text("Choose files").wait_for()

    def read(paths):
        page.get_by_label("Choose files").set_input_files(paths)
        page.get_by_role("status").get_by_text(f"{len(paths)} result").wait_for(timeout=600_000)
        with page.expect_download():
            page.get_by_role("button", name="Download CSV").click()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium"), args=["--disable-gpu"]).new_page()
        print_row("The page: opened, and its key accepted", [measure_seconds(unlock)])
        print_row(
            "The page: chosen, shown and downloaded", [measure_seconds(partial(read, paths)) for paths in path_lists]
        )


def time_batches(path_lists, directory):
    def predict(paths, *options):
        subprocess.run([BIN / "demur", "predict", *paths, *options], check=True, capture_output=True)

    print_heading("demur predict, from its start", path_lists)
    csv_times_s = [measure_seconds(partial(predict, paths, "--csv")) for paths in path_lists]
    print_row("--csv", csv_times_s)
    commands = [partial(predict, paths, "--out", directory / f"{len(paths)}.csv") for paths in path_lists]
    batch_times_s = list(map(measure_seconds, commands))
    print_row("--out", batch_times_s)
    print_row("--out again, with nothing left to do", map(measure_seconds, commands))
    print(
        f"  On {len(path_lists[-1])} files, --out has {csv_times_s[-1] / batch_times_s[-1]:.0%} of the speed of --csv"
    )


def measure_batch_memory(directory, count):
    for index in range(count):
        kind = (256, "PA") if index % round(1 / FRONTAL_FRACTION) == 0 else (16, "LL")
        write_radiograph(directory / "many" / str(index // 1000) / f"{index}.dcm", *kind)
    output_path = directory / "many.csv"
    start = time.perf_counter()
    process = subprocess.Popen(
        [BIN / "demur", "predict", directory / "many", "--out", output_path], stdout=subprocess.DEVNULL
    )
    with sample_in_background(
        lambda: (output_path.stat().st_size if output_path.exists() else 0, measure_memory_mb(process.pid)), 0.1
    ) as samples:
        assert process.wait() == 0
    elapsed_s = time.perf_counter() - start
    size = output_path.stat().st_size
    assert pd.read_csv(output_path, usecols=["files"]).files.nunique() == count
    print(f"\n--out on {count:,} files, {FRONTAL_FRACTION:.0%} of them frontal radiographs: {elapsed_s:.0f} s")
    for fraction in (0.25, 0.5, 1):
        peak = max((mb for written, mb in samples if written <= fraction * size), default=0)
        print(f"  Peak memory, including decoders, up to {fraction:.0%} of the rows: {peak:.0f} MB")


def main(directory, device):
    paths = [write_radiograph(directory / "radiographs" / f"{index}.dcm") for index in range(DIRECTORY_FILE_COUNT)]
    key = secrets.token_hex(16)
    path_lists = (paths[:1], paths[1 : 1 + REQUEST_FILE_COUNT])
    with run_server(env=build_environment(api_keys=key)) as server:
        server.headers["X-API-Key"] = key
        time_output_formats(server, key, path_lists)
        for benchmark in (partial(time_dicomweb, directory=directory), time_page):
            try:
                benchmark(server, key, path_lists)
            except pytest.skip.Exception as reason:
                print(f"  Not timed: one part {reason}")
    time_batches((paths[:1], paths), directory)
    measure_batch_memory(directory, LARGE_BATCH_FILE_COUNT)


def time_formats_alone(directory):
    paths = [write_radiograph(directory / f"{index}.dcm") for index in range(1 + REQUEST_FILE_COUNT)]
    with run_server() as server:
        time_output_formats(server, None, (paths[:1], paths[1:]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        if sys.argv[1:] == ["formats"]:
            time_formats_alone(Path(directory))
        else:
            measure_batch_memory(Path(directory), int(sys.argv[1]) if sys.argv[1:] else 100_000)
