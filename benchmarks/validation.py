"""Times `demur-train evaluate` and `calibrate` as new processes, on a spreadsheet with images and on records."""

import subprocess
from functools import partial

import cv2
import numpy as np
from pydicom import uid

from benchmarks.timing import measure_seconds
from demur import Predictor
from tests.samples import encode_jpeg, make_dicom
from tests.servers import BIN
from tests.training import site


def main(directory, device, studies=(20, 400), records=(100, 2000)):
    print(f"\nValidation, in seconds\n  {'':<44}{'evaluate':>10}{'calibrate':>10}")
    for count in studies:
        export = directory / f"export{count}"
        sheet = directory / f"sheet{count}.xlsx"
        sheet.write_bytes(site.make_irregular_sheet(site.write_export(export, range(count), _encode_jpeg_dicom)))
        _time_commands(
            f"xlsx, {count:,} studies as 1920x1800 JPEG DICOM", directory / f"s{count}", sheet, "--images", export
        )
    with Predictor("chest", device) as predictor:
        for count in records:
            store = directory / f"{count}.db"
            (readings, labels) = site.simulate_trial(predictor.tasks[0].card, range(count))
            site.store_records(store, predictor, site.build_results(predictor, readings), labels)
            _time_commands(f"SQLite, {count:,} records with outcomes", directory / f"r{count}", store)


def _encode_jpeg_dicom(pixels, **tags):
    return make_dicom(cv2.resize(pixels, np.multiply(4, pixels.shape[::-1])), uid.JPEGBaseline8Bit, encode_jpeg, **tags)


def _time_commands(name, output_directory, *data):
    run = partial(subprocess.run, check=True, capture_output=True)
    commands = (
        [BIN / "demur-train", subcommand, "chest", *data, "--out", output_directory / subcommand]
        for subcommand in ("evaluate", "calibrate")
    )
    print(
        f"  {name:<44}" + "".join(f"{measure_seconds(partial(run, command)):10.1f}" for command in commands), flush=True
    )
