"""A sheet with its export, a plain table and the records give the same metrics, which equal scikit-learn's."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydicom
import pytest
from scipy import stats
from sklearn import metrics

from demur import DemurError, Predictor
from demur.bundles.loading import load_bundle
from demur_training.bundles.work_directory import reserve_work_directory
from demur_training.bundles.writer import check_destination, write_bundle
from demur_training.datasets.labels import GRADES
from demur_training.datasets.pacs_export import PacsExport
from demur_training.evaluation.metrics import bootstrap_intervals, compute_fraction
from tests.samples import make_workbook
from tests.servers import RESAMPLES, run_demur_train
from tests.training import site
from tests.training.site import HEADINGS

WITHOUT_TORCH_PROGRAM = """
import sys
from importlib.machinery import PathFinder

class Light(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        absent = name in "torch torchvision lightning timm onnx onnxruntime sklearn openpyxl".split()
        return None if absent else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Light
from demur_training.cli.main import app
from demur_training.evaluation import metrics
metrics._RESAMPLES = int(sys.argv.pop())
app()
"""


def run_without_torch(*arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH_PROGRAM, *map(str, arguments), str(RESAMPLES)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


def read_calibration(directory):
    """Return the bundle's calibration as JSON, without the data set's name."""
    calibration = load_bundle(directory).card.calibration.model_dump()
    name = calibration["calibrated_on"]
    return json.dumps(calibration | {"figures": None}).replace(f'"{name}"', "")


@pytest.fixture(scope="module")
def hospital(tmp_path_factory, site_model):
    """30 labelled studies, among all else that an export and a sheet hold; and the sheet's report."""
    directory = tmp_path_factory.mktemp("hospital")
    (predictor, bundle) = site_model
    table = site.write_export(export := directory / "export", range(30))
    table.drop(columns="accession").to_csv(plain := directory / "labels.csv", index=False)
    (export / "lateral").write_bytes(site.make_site_radiograph(0, SOPInstanceUID="1.9", ViewPosition="LL"))
    (export / "unread").write_bytes(site.make_site_radiograph(77))
    (export / "README.TXT").write_text("Exported by the PACS")
    (sheet := directory / "audit.xlsx").write_bytes(site.make_irregular_sheet(table, [["Name", 999, "Yes", "No"]]))
    traced_results = site.trace_paths(predictor, table["file"])
    results = [traced.result for traced in traced_results]
    site.store_records(records := directory / "trial.db", predictor, traced_results, site.build_outcomes(table))
    printed = run_demur_train("evaluate", bundle, sheet, "--images", export, "--out", report := directory / "report")
    return SimpleNamespace(**locals())


def test_a_sheet_a_table_and_the_records_give_the_same_report(hospital, tmp_path):
    for data in (hospital.plain, hospital.records):
        run_demur_train("evaluate", hospital.bundle, data, "--out", tmp_path)
        assert site.read_report_metrics(tmp_path) == site.read_report_metrics(hospital.report)


def test_a_sheet_a_table_and_the_records_give_the_same_calibration_without_torch(hospital, tmp_path):
    command = ("calibrate", "--from-scratch", hospital.bundle)
    run_without_torch(*command, hospital.sheet, "--images", hospital.export, "--out", tmp_path / "sheet")
    for data in (hospital.plain, hospital.records):
        run_demur_train(*command, data, "--out", tmp_path / "other", "--overwrite")
        assert read_calibration(tmp_path / "other") == read_calibration(tmp_path / "sheet")
        assert site.read_report_metrics(tmp_path / "other") == site.read_report_metrics(tmp_path / "sheet")
    rules, before = (load_bundle(item).card.calibration.findings for item in (tmp_path / "sheet", hospital.bundle))
    assert [name for name in rules if rules[name] != before[name]] == list(HEADINGS)
    assert b"000017" not in b"".join(path.read_bytes() for path in (tmp_path / "sheet").glob("*.[jh]*"))
    message = run_demur_train("evaluate", tmp_path / "sheet", hospital.records, "--out", tmp_path / "x", succeeds=False)
    assert "calibrated on every patient" in message


@pytest.mark.parametrize("finding", HEADINGS)
def test_metrics_equal_scikit_learn_on_served_decisions(hospital, finding):
    definite = hospital.table[finding].to_numpy() >= 0
    verdicts = np.array([result.findings[finding] for result in hospital.results], object)[definite]
    truth = hospital.table[finding][definite]
    report_metrics = site.read_report_metrics(hospital.report)
    expected = site.compute_sklearn_metrics(truth, [verdict.decision for verdict in verdicts])
    assert expected["sensitivity"] > 0 or expected["specificity"] > 0
    assert site.get_point_estimates(report_metrics["summary"]["findings"][finding], expected) == site.make_approximate(
        expected
    )
    probabilities = np.array([verdict.probability for verdict in verdicts], float)
    is_scored = ~np.isnan(probabilities)  # a study with a hidden lung has no probability
    expected["auc"] = metrics.roc_auc_score(truth[is_scored], probabilities[is_scored])
    assert site.get_point_estimates(report_metrics["findings"][finding], expected) == site.make_approximate(expected)


def test_unmatched_items_are_counted_and_listed(hospital):
    listed = pd.read_csv(hospital.report / "unmatched.csv")
    assert sorted((kind, name.rpartition("/")[2]) for kind, name in listed[["kind", "name"]].to_numpy()) == [
        ("images without a row", "000077"),
        ("other views and stray files", "000000"),
        ("other views and stray files", "README.TXT"),
        ("rows without images", "row 35: 999"),
    ]
    for text in (hospital.printed, (hospital.report / "report.html").read_text()):
        assert "30 studies of 15 patients" in text
        assert "rows without images: 1" in text


def test_every_case_is_listed_with_the_wrong_answers_first_and_only_the_lists_name_a_study(hospital):
    cases = pd.read_csv(hospital.report / "cases.csv", dtype=str)
    served = {(r.accession, name): r.findings[name].decision for r in hospital.results for name in HEADINGS}
    assert cases.set_index(["accession", "finding"])["decision"].to_dict() == served
    wrong = (cases["decision"] != "abstain") & (cases["label"] != "uncertain") & (cases["decision"] != cases["label"])
    assert list(cases["result"] == "wrong") == list(wrong) == sorted(wrong, reverse=True)
    assert cases["files"].isna().all()
    texts = {path.name: path.read_text() for path in hospital.report.iterdir()}
    assert not any("Planted" in text or "patient-" in text for text in texts.values())
    assert [name for name, text in texts.items() if "1.2.3.17" in text] == ["cases.csv"]


def test_the_groups_come_from_the_tags_and_a_tag_stays_text(hospital):
    groups = site.read_report_metrics(hospital.report)["by_group"]["cardiomegaly"]
    sizes = {"scanner <b>Bolt": 10, "scanner Acme": 20, "view PA": 30, "sex F": 16, "sex M": 14, "age 18 to 39": 30}
    assert {name: group["studies"] for name, group in groups.items()} == sizes
    assert "&lt;b&gt;Bolt" in (page := (hospital.report / "report.html").read_text())
    assert "<b>Bolt" not in page


def test_ambiguous_row_is_excluded_and_incomplete_study_is_never_negative(site_model, tmp_path):
    radiographs = {
        "a": site.make_site_radiograph(1, AccessionNumber="017"),
        "b": site.make_site_radiograph(2, AccessionNumber="0017"),
        "c": site.make_site_radiograph(3)[:-9000],
        "d": site.make_site_radiograph(4),
        "e": site.make_site_radiograph(4, SOPInstanceUID="1.9")[:-9000],
    }
    for name, content in radiographs.items():
        (tmp_path / name).write_bytes(content)
    (sheet := tmp_path / "sheet.csv").write_text("Accession;Cardiomegaly\n17;no\n3;no\n4;no\n")
    run_demur_train("evaluate", site_model[1], sheet, "--images", tmp_path, "--out", tmp_path / "report")
    listed = pd.read_csv(tmp_path / "report/unmatched.csv", index_col="name")
    assert "several patients or orders (0017, 017)" in listed.loc["row 2: 17", "detail"]
    assert "None of its files can be used" in listed.loc["row 3: 3", "detail"]
    ((accession, decision),) = pd.read_csv(tmp_path / "report/cases.csv")[["accession", "decision"]].to_numpy()
    assert (accession, decision != "negative") == (4, True)
    assert "may have lost a file" in (tmp_path / "report/report.html").read_text()


def match_sheet(site_model, directory, radiographs, accessions):
    """Return the cohort of a sheet that labels `accessions`, and of the export `radiographs`."""
    for index, content in enumerate(radiographs):
        (directory / f"{index}.dcm").write_bytes(content)
    (sheet := directory / "sheet.csv").write_text("Accession,Cardiomegaly\n" + ",no\n".join([*accessions, ""]))
    return PacsExport(sheet, directory, {"cardiomegaly": ()}, None, None).build_cohort(site_model[0].tasks[0])


def test_the_row_of_an_unreadable_study_does_not_label_a_similar_accession_number(site_model, tmp_path):
    radiographs = [
        site.make_site_radiograph(2, AccessionNumber="007001")[:-9000],
        site.make_site_radiograph(4, AccessionNumber="7001"),
        site.make_site_radiograph(6),
    ]
    cohort = match_sheet(site_model, tmp_path, radiographs, ["007001", "6"])
    assert list(cohort.rows["accession"]) == ["000006"]
    assert ("rows without images", "row 2: 007001") in [item[:2] for item in cohort.unmatched]


@pytest.mark.parametrize("difference", [{"PatientName": "B^B"}, {"StudyDate": "20260301"}, {"PatientAge": "071Y"}])
def test_patients_under_one_placeholder_id_are_not_joined(site_model, tmp_path, difference):
    tags = {"PatientID": "ANON", "PatientName": "A^A", "StudyDate": "20260101", "PatientAge": "030Y"}
    shared = tags | {"AccessionNumber": "17", "StudyInstanceUID": "1.2.3", "PatientSex": "F"}
    radiographs = [
        site.make_site_radiograph(2, **shared),
        site.make_site_radiograph(4, **shared | difference),
        site.make_site_radiograph(6, **tags),
        site.make_site_radiograph(8, **tags | {"PatientName": "C^C"}),
    ]
    cohort = match_sheet(site_model, tmp_path, radiographs, ["17", "6", "8"])
    assert [item[:2] for item in cohort.unmatched] == [("ambiguous rows", "row 2: 17")]
    assert cohort.rows["patient"].nunique() == 2


@pytest.mark.parametrize(
    ("text", "with_images", "message"),
    [
        ("Accession,Effusion\n1,yes\n", False, "Give the directory of their images with --images"),
        ("Accession,Effusion\n1,yes\n2,stable\n", True, "row 3, column 'effusion': 'stable'"),
        ("Accession,Effusion\nX1,yes\n", True, "row 2: X1. No file has its number"),
    ],
)
def test_a_sheet_that_cannot_be_used_gets_its_cause_and_writes_nothing(hospital, tmp_path, text, with_images, message):
    (sheet := tmp_path / "sheet.csv").write_text(text)
    images = ("--images", hospital.export) * with_images
    assert message in run_demur_train("evaluate", "chest", sheet, *images, "--out", tmp_path / "out", succeeds=False)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def lab(studies, tmp_path_factory):
    """Half of the simulated studies, in a sheet by UID and in a lab's own words."""
    directory = tmp_path_factory.mktemp("lab")
    words = {"normal": "None", "early": "Mild", "significant": "severe AS"}
    table = pd.read_csv(studies / "manifest.csv").query("study_id > 'study0012'")
    table = table.assign(file=f"{studies}/" + table["file"])
    table.drop(columns="view").to_csv(plain := directory / "labels.csv", index=False)
    grades = {pydicom.dcmread(file).StudyInstanceUID: label for file, label in table[["file", "label"]].to_numpy()}
    rows = [["Valve clinic"], ["Study Instance UID", "AS grade"], *([uid, words[item]] for uid, item in grades.items())]
    (sheet := directory / "clinic.xlsx").write_bytes(make_workbook(rows))
    with Predictor("echo", device="cpu", fingerprints=True) as predictor:
        traced_results = site.trace_paths(predictor, table["file"])
        results = [traced.result for traced in traced_results]
        labels = {uid: {"aortic_stenosis": grade} for uid, grade in grades.items()}
        site.store_records(records := directory / "trial.db", predictor, traced_results, labels)
    answers = [(GRADES.index(grades[item.study_uid]), item.severity) for item in results]
    return SimpleNamespace(sources=[(sheet, "--images", studies), (plain,), (records,)], answers=answers)


def test_echo_metrics_equal_scikit_learn(lab, tmp_path):
    run_demur_train("evaluate", "echo", *lab.sources[0], "--out", tmp_path)
    findings = site.read_report_metrics(tmp_path)["summary"]["findings"]
    for name, min_grade in (("early_or_worse", 1), ("significant", 2)):
        decisions = dict.fromkeys(GRADES[:min_grade], "negative") | dict.fromkeys(GRADES[min_grade:], "positive")
        expected = site.compute_sklearn_metrics(
            *zip(*((g >= min_grade, decisions.get(s, s)) for g, s in lab.answers), strict=True)
        )
        assert site.get_point_estimates(findings[name], expected) == site.make_approximate(expected)
    assert "clips are simulated" in (tmp_path / "report.html").read_text().partition("</section>")[0]


def test_an_echo_sheet_a_table_and_the_records_give_the_same_calibration_and_report(lab, tmp_path):
    outputs = []
    for source in lab.sources:
        run_demur_train("calibrate", "echo", *source, "--out", tmp_path, "--overwrite")
        outputs.append((read_calibration(tmp_path), site.read_report_metrics(tmp_path)))
    assert outputs[0] == outputs[1] == outputs[2]
    assert outputs[0][0] != read_calibration("echo")


@pytest.mark.parametrize("hits", [0, 1, 2, 30])
def test_the_interval_of_a_rare_event_is_no_narrower_than_the_exact_one(hits):
    missed = np.arange(30) < hits
    actual = bootstrap_intervals(lambda rows: {"rate": compute_fraction(missed[rows])}, np.arange(30))["rate"]
    exact = stats.binomtest(hits, 30).proportion_ci()
    assert (actual["low"] <= exact.low + 1e-4, actual["high"] >= exact.high - 1e-4) == (True, True)
    assert actual["high"] - actual["low"] < exact.high - exact.low + 0.02


@pytest.mark.parametrize("name", ["cases.csv", "unmatched.csv", "differences.csv"])
def test_no_report_replaces_its_input_or_a_foreign_file(hospital, tmp_path, name):
    content = hospital.plain.read_bytes()
    (path := tmp_path / name).write_bytes(content)
    for data, message in ((path, "is an input"), (hospital.plain, "not from an earlier report")):
        assert message in run_demur_train("evaluate", hospital.bundle, data, "--out", tmp_path, succeeds=False)
        options = ("--cases", tmp_path, "--out", tmp_path / "bundle")
        assert message in run_demur_train("calibrate", hospital.bundle, data, *options, succeeds=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_foreign_files_are_not_taken_for_a_bundle_or_a_work_directory(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"mine")
    with pytest.raises(DemurError, match="not a bundle's"):
        check_destination(tmp_path, overwrite=True)
    (tmp_path / "table.csv").write_bytes(b"mine")
    with pytest.raises(DemurError, match=r"holds table\.csv but no run\.json"):
        reserve_work_directory(tmp_path, {})


@pytest.mark.parametrize(
    ("options", "expected"), [([], (0, None)), (["--no-normal"], (0, None)), (["--normal"], (0.3, 0.02))]
)
def test_triage_that_is_not_refitted_answers_normal_only_on_request(hospital, tmp_path, options, expected):
    bundle = load_bundle(hospital.bundle)
    calibration = bundle.card.calibration
    triage = calibration.triage.replace_fields(negative_below=0.3, missed=0.02, caveat=None)
    card = bundle.card.replace_fields(calibration=calibration.replace_fields(triage=triage))
    write_bundle(tmp_path / "before", card, bundle.files, {}, False)
    run_demur_train("calibrate", tmp_path / "before", hospital.records, *options, "--out", tmp_path / "after")
    triage = load_bundle(tmp_path / "after").card.calibration.triage
    assert (triage.negative_below, triage.missed) == expected
