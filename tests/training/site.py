"""Synthetic hospital data: a PACS export with opaque names, its sheet, a plain table, and records."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from demur.imaging.dicom.header import ImageHeader
from demur.inputs.files import iter_path_files
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.record import build_record
from demur.records.store import Store
from demur.schemas.options import PredictOptions
from demur.schemas.screening import ScreeningResult
from demur.tasks.aggregation import TracedResult
from demur.tasks.base import FileInference
from demur.tasks.chest.scores import RadiographScores
from demur.tasks.gate import compute_sigmoid
from tests.samples import load_chest_pixels, make_dicom, make_workbook

HEADINGS = {"cardiomegaly": "Cardiomegaly (Y/N)", "pleural_effusion": "Effusion"}


def make_site_radiograph(number, heart=0.0, fluid=0.0, encode=make_dicom, **tags):
    """Return a randomly cropped radiograph. `heart` widens the heart and `fluid` adds an effusion; both are 0 to 1."""
    rng = np.random.default_rng(number)
    image = load_chest_pixels().astype(np.float32)
    rows, columns = np.indices(image.shape, np.float32)
    around_heart = np.exp(-(((rows - 320) / 110) ** 2) - ((columns - 255) / 130) ** 2)
    image = cv2.remap(image, columns - (columns - 255) * around_heart * (1.2 * heart - 0.6), rows, cv2.INTER_LINEAR)
    shadow = cv2.ellipse(np.zeros_like(image), (110, 420), (110, int(170 * fluid)), 0, 0, 360, 1, -1)
    image += cv2.GaussianBlur(shadow, (0, 0), 8) * (200 - image).clip(0)
    top, left = rng.integers(20, size=2)
    default_tags = {
        "AccessionNumber": f"{number:06}",
        "StudyInstanceUID": f"1.2.3.{number}",
        "SOPInstanceUID": f"1.2.4.{number}",
        "PatientID": f"patient-{number // 2}",
        "PatientName": "Planted^Name",
        "PatientAge": f"{25 + number // 2 % 60:03}Y",
        "PatientSex": "FM"[number // 2 % 2],
        "ViewPosition": "PA",
        "Manufacturer": ["Acme", "<b>Bolt"][number % 3 == 0],
    }
    pixels = image[top : top + 480, left : left + 450] + rng.integers(-2, 3, (480, 450))
    return encode(pixels.clip(0, 255).astype(np.uint8), **default_tags | tags)


def write_export(directory, numbers, encode=make_dicom):
    """Write a radiograph per number, and return the plain table. A few labels are wrong or uncertain."""
    rows = []
    for number in numbers:
        rng = np.random.default_rng([1, number])
        name = hashlib.sha256(str(number).encode()).hexdigest()
        sizes = rng.random(2)
        path = directory / name[:1] / name[1:9]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make_site_radiograph(number, *sizes.tolist(), encode))
        labels = np.where(rng.random(2) < 0.05, -1, sizes + rng.normal(0, 0.1, 2) > 0.5)
        rows.append((str(path), f"patient-{number // 2}", f"{number:06}", *labels))
    return pd.DataFrame(rows, columns=["file", "patient_id", "accession", *HEADINGS])


def make_irregular_sheet(table, extra_rows=()):
    """Return `table` as xlsx with a title, an empty row, label words, a name column and no leading zeros."""
    words = {1: "Yes", 0: "no ", -1: "?"}
    rows = [["Name", int(row.accession), *(words[row[finding]] for finding in HEADINGS)] for _, row in table.iterrows()]
    return make_workbook(
        [["Chest audit"], [], ["Patient", "Accession No.", *HEADINGS.values()], *rows[::-1], [], *extra_rows]
    )


def store_records(location, predictor, results, labels, shadow_of=None):
    """Stores the predictor's results, and the outcomes: from a study's accession number or UID to its labels.

    `shadow_of` are the identities, as this returns them, of the results that were served for the same studies.
    """
    with closing(Store(location)) as store:
        store.register_tasks(predictor.tasks)
        served = shadow_of or [None] * len(results)
        rows = [
            build_record(result, PredictOptions(), store.hasher, value)
            for result, value in zip(results, served, strict=True)
        ]
        store.add_records(rows)
        add_outcomes(
            store, [Outcome(*((None, key) if "." in key else (key, None)), value) for key, value in labels.items()]
        )
    return [row.identity for row in rows]


def build_outcomes(table):
    return table.set_index("accession")[list(HEADINGS)].to_dict("index")


def simulate_trial(card, numbers):
    """Return simulated network outputs for `numbers`, and their true labels by accession number."""
    rules = [card.calibration.findings[name] for name in HEADINGS]
    to_logits = np.linalg.pinv([rule.weights for rule in rules])
    biases = [rule.bias for rule in rules]
    readings = []
    labels = {}
    for number in numbers:
        rng = np.random.default_rng([2, number])
        log_odds = rng.normal(-2, 3, len(rules))
        logits = to_logits @ (log_odds - biases) + rng.normal(0, 0.05, len(to_logits))
        outputs = {"logits": logits, "evidence": np.full(card.network.outputs["evidence"], 20)}
        scores = RadiographScores(
            {name: values.astype(np.float32) for name, values in outputs.items()}, ScreeningResult(None)
        )
        header = ImageHeader(
            f"patient-{number}", f"1.2.3.{number}", f"1.2.4.{number}", f"T{number}", None, 50, "F", "PA"
        )
        readings.append(FileInference("", header, scores, rng.bytes(32), fingerprint=int(rng.integers(2**62))))
        present = rng.random(len(rules)) < compute_sigmoid(log_odds)
        labels[header.accession] = dict(zip(HEADINGS, map(int, present), strict=True))
    return readings, labels


def build_results(predictor, readings):
    return [
        TracedResult(predictor.tasks[0].build_result([reading], [], PredictOptions()), (reading,))
        for reading in readings
    ]


def trace_paths(predictor, paths):
    """Return the results for the files at `paths`, with their network outputs."""
    return predictor.trace_files(
        [file for path in paths for file in iter_path_files(Path(path))], PredictOptions()
    ).results


def read_report_metrics(directory):
    """Return the metrics of the report in `directory`, without the keys that describe the data source."""
    report = json.loads((directory / "report.json").read_text())
    return {
        name: value for name, value in report.items() if name not in ("data", "notes", "unmatched", "period", "date")
    }


def compute_sklearn_metrics(truth, decisions, weights=None):
    """Compute the metrics with scikit-learn. An abstention is never correct; a metric without cases is None."""
    truth = np.where(truth, "positive", "negative")
    decisions = list(map(str, decisions))
    options = {"labels": ["positive", "negative"], "sample_weight": weights, "zero_division": np.nan}
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth, decisions, average=None, **options)
    missed = metrics.recall_score(truth == "positive", np.equal(decisions, "negative"), sample_weight=weights)
    names = ("ppv", "npv", "sensitivity", "specificity", "false_negative_rate")
    return {name: None if np.isnan(x) else x for name, x in zip(names, (*precision, *recall, missed), strict=True)}


def get_point_estimates(report_metrics, names):
    return {name: report_metrics[name]["value"] for name in names}


def make_approximate(expected):
    return pytest.approx(expected, abs=1e-4)
