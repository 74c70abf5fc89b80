"""A report's first page: its verdict, period and size in print. A bundle recognises re-encoded calibration images."""

import json
import re
from datetime import date

import cv2
import numpy as np
import pandas as pd
import pytest

from demur.bundles.loading import load_bundle
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.chest.task import ChestTrainingTask
from demur_training.evaluation.sentences import describe_targets, describe_verdict
from demur_training.workflow import WorkflowOptions
from tests.browsers import launch_chromium
from tests.samples import encode_image, make_dicom
from tests.servers import run_demur_train
from tests.training import site
from tests.training.test_chest_sites import make_site


@pytest.mark.parametrize(
    ("here", "elsewhere", "expected"),
    [
        ("kept", "kept", "Every promise is kept."),
        ("kept", "open", "Not known yet"),
        ("not_validated", "kept", "Not known yet"),
        ("kept", "broken", "Promise broken for edema at south."),
    ],
)
def test_the_worst_promise_at_any_site_decides_the_verdict(here, elsewhere, expected):
    first, second = ({"findings": {"edema": {"promise": 0.1, "promise_is": status}}} for status in (here, elsewhere))
    assert describe_verdict({"summary": first, "other_sites": {"south": second}}).startswith(expected)


@pytest.mark.parametrize(("status", "has_rate"), [("broken", True), ("not_validated", False)])
def test_a_rate_is_quoted_only_if_it_is_known(status, has_rate):
    check = {"promise": 0.1, "promise_is": status, "patients_missed": 1, "patients_with_it": 1}
    check["promise_rate"] = {"value": 1.0, "low": 0.025, "high": 1.0}
    (sentence,) = describe_targets({"summary": {"promise": None, "findings": {"edema": check}}})
    assert re.search(r"Missed 1 of 1 patient\b", sentence)
    assert ("100.0%" in sentence) is has_rate


@pytest.mark.slow
def test_the_first_page_has_the_period_and_fits_a4_and_letter():
    card = load_bundle("chest").card
    sites = [make_site(name, 100, seed, names=card.network.labels) for seed, name in enumerate(("north", "south"))]
    for scored in sites:
        scored.data.rows["study_date"] = [f"2020-06-{1 + index % 28:02}" for index in range(100)]
        scored.data.rows[["file", "fingerprint"]] = ["image.png", 0]
    task = ChestTrainingTask()
    joined = task.join_sites(card, sites, DatasetFingerprints())
    report = task.build_report(card, joined, WorkflowOptions(), cross_validate=False)
    files = report.add_notes(*["A note on the weights of one finding. " * 4] * 20).render_files()
    metrics = json.loads(files["report.json"])
    assert metrics["period"] == ["2020-06-01", "2020-06-28"]
    assert abs(date.fromisoformat(metrics["date"]) - date.today()).days <= 1
    first_page = files["report.html"].decode().partition("</section>")[0]
    assert (
        first_page.index(metrics["verdict"]) < first_page.index("2020-06-01 to 2020-06-28") < first_page.index("<h2>")
    )
    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_content(first_page)
        for paper in ("A4", "Letter"):
            assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1


def test_calibration_images_are_recognised_in_another_encoding(site_model, tmp_path):
    def get_pixels(number):
        return site.make_site_radiograph(number, number % 2, number % 3 / 2, encode=lambda pixels, **_: pixels)

    def write_table(name, numbers, encode):
        (directory := tmp_path / name).mkdir()
        for number in numbers:
            (directory / str(number)).write_bytes(encode(get_pixels(number), number))
        table = pd.DataFrame({"file": numbers, "patient_id": numbers, "cardiomegaly": np.mod(numbers, 2)})
        table.to_csv(directory / "labels.csv", index=False)
        return directory

    def encode_dicom(pixels, number):
        return make_dicom(
            pixels.astype(np.uint16) * 16, BitsStored=12, AccessionNumber=f"A{number}", PatientID=f"P{number}"
        )

    def encode_jpeg(pixels, _):
        return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()

    bundle = tmp_path / "bundle"
    originals = write_table("png", list(range(10)), lambda pixels, _: encode_image(pixels))
    run_demur_train("calibrate", site_model[1], originals, "--out", bundle)
    (sheet := tmp_path / "sheet.csv").write_text("Accession,Cardiomegaly\nA1,yes\nA2,no\nA50,no\n")
    export = write_table("dicom", [1, 2, 50], encode_dicom)
    for data in ([export], [sheet, "--images", export], [write_table("jpeg", [1, 2, 50], encode_jpeg)]):
        message = run_demur_train("evaluate", bundle, *data, "--out", tmp_path / "report", succeeds=False)
        assert "is calibrated on 2 of these 3 files" in message
