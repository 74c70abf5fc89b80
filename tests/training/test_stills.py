"""Tests models for stills: training on a TMED-2 layout, serving, custom class names, and Table 1."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

from demur import Predictor
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.echo.simulator.anatomy import Valve
from demur_training.echo.simulator.scanner import render_scan
from demur_training.echo.task import EchoTrainingTask
from tests.samples import make_cine
from tests.servers import run_demur_train, run_server

FAST_OPTIONS = ("--recipe", "stills-small", "--batch-size", 16, "--device", "cpu")
SEVERITIES = {"no_AS": -0.2, "mild_AS": 0.9, "mildtomod_AS": 1.1, "moderate_AS": 2, "severe_AS": 2.3}
HEADER = "query_key,view_classifier_split,diagnosis_classifier_split,view_label,diagnosis_label,SourceFolder"
TWO_CLASSES = ("--class", "Open", "--class", "shut valve")


def make_frames(view, severity, frames, seed):
    return render_scan(view, Valve(severity), np.arange(frames) * 40.0, 800, np.random.default_rng(seed))


def save_still(path, view, severity, seed):
    """Save a still in TMED-2's format: 112 px, padded to a square, with the text masked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sector = np.pad(make_frames(view, severity, 1, seed)[0, 14:174, 60:220], 20)
    path.write_bytes(cv2.imencode(".png", cv2.resize(sector, (112, 112), interpolation=cv2.INTER_AREA))[1])


@pytest.fixture(scope="module")
def tmed_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("tmed")
    lines = [HEADER]
    for patient in range(100):
        label = list(SEVERITIES)[(0, 1, 3, 0, 2, 4)[patient % 6]]
        split = "train" if patient < 60 else "val" if patient < 88 else "test"
        for index, view in enumerate(["PLAX", "PSAX", "PLAX", "PSAX", "A4C", "A4CorA2CorOther"]):
            key = f"{patient}s1_{index}.png"
            directory = "view_and_diagnosis_labeled_set/labeled"
            save_still(
                root / directory / key, view.replace("A4CorA2CorOther", "A2C"), SEVERITIES[label], [patient, index]
            )
            lines.append(f"{key},{split},{split},{view},{label},{directory}")
    save_still(root / "view_labeled_set/labeled/500s1_0.png", "PLAX", 0, 0)
    lines.append("500s1_0.png,train,not_used,PLAX,Not_Provided,view_labeled_set/labeled")
    (root / "DEV479").mkdir()
    for fold in range(3):
        (root / f"DEV479/TMED2_fold{fold}_labeledpart.csv").write_text("\n".join(lines))
    return root


@pytest.fixture(scope="module")
def two_class_dataset(tmp_path_factory):
    """A dataset with two classes, one non-parasternal still, and one mislabelled patient."""
    root = tmp_path_factory.mktemp("own")
    rows = []
    for patient in range(60):
        for index in range(3):
            file = f"={patient}-{index}.png"
            is_closed = patient % 2
            view = "A4C" if patient == 1 and index == 0 else "PSAX"
            save_still(root / file, view, 2.2 * is_closed, [patient, index])
            label = "Shut Valve" if is_closed or patient == 0 else "open"
            split = "train" if patient < 44 else "val"
            rows.append((file, patient, 1, view, label, split, ["Bicuspid", "", ""][patient % 3], index))
    columns = ["file", "patient_id", "study_id", "view", "label", "split", "Valve", "take"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "labels.csv", index=False)
    return root


def test_model_trained_on_tmed_stills_grades_clips(tmed_dataset, tmp_path):
    assert "12 studies" in run_demur_train(
        "echo", tmed_dataset, "--out", tmp_path / "echo", *FAST_OPTIONS, "--epochs", 15
    )
    with run_server("--models", tmp_path / "echo") as client:
        for severity, grade in ((-0.2, "normal"), (2.3, "significant")):
            views = enumerate(["PLAX", "PSAX", "A4C"])
            exam = [
                ("file", make_cine(make_frames(view, severity, 30, seed), StudyInstanceUID="1.2"))
                for seed, view in views
            ]
            (study,) = client.post("/predict", files=exam).json()["results"]
            assert [clip["reason"] for clip in study["clips"]] == [None, None, "other_view"]
            assert (study["severity"], study["model"]["trained_on"]) == (grade, "TMED-2")


def test_custom_classes_produce_pseudo_label_review_and_subgroup_report(two_class_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(two_class_dataset)
    options = (*FAST_OPTIONS, *TWO_CLASSES, "--epochs", 12, "--subgroup", "valve", "--subgroup", "take")
    assert "have to declare views=parasternal" in run_demur_train("echo", ".", "--out", tmp_path / "echo", *options)

    review = pd.read_csv(tmp_path / "echo.work/pseudo_labels.csv")
    assert len(review) == 44 * 3 - 1
    assert review["difficulty"].is_monotonic_decreasing
    assert sorted(review["file"][:3]) == ["'=0-0.png", "'=0-1.png", "'=0-2.png"]
    assert review.loc[0, ["label", "likeliest"]].tolist() == ["shut valve", "Open"]

    subgroups = json.loads((tmp_path / "echo/report.json").read_text())["subgroups"]
    assert {name: metrics["studies"] for name, metrics in subgroups["valve"]["studies"].items()} == {
        "(blank)": 11,
        "bicuspid": 5,
    }
    assert list(subgroups["take"]) == ["clips"]
    assert "Studies by valve: confidence" in (tmp_path / "echo/report.html").read_text()

    predictor = Predictor(tmp_path / "echo", "cpu")
    clip = make_cine(make_frames("PSAX", 2.2, 30, 0))
    assert predictor.predict(clip).results[0].reason == "view_unverified"
    assert predictor.predict(clip, views="parasternal").results[0].probabilities["shut valve"] > 0.5


def test_compare_reports_six_methods_and_trains_the_shared_first_round_once(two_class_dataset, tmp_path):
    output = run_demur_train(
        "compare", two_class_dataset, "--out", tmp_path, *FAST_OPTIONS, *TWO_CLASSES, "--epochs", 8, "--seeds", 2
    )
    table = pd.read_csv(tmp_path / "table.csv")
    methods = ["vanilla", "abstention", "tmc", "rt4u", "pseudo-t", "pseudo-d"]
    assert table.groupby("method", sort=False).size().to_dict() == dict.fromkeys(methods, 2 * 2)
    trained_steps = [path.parent.name.split("-", 1)[1] for path in tmp_path.glob("seed0/*/result.pt")]
    assert sorted(trained_steps) == sorted(methods)
    assert table.groupby("method")["accuracy"].mean().min() > 0.7
    # Validation accuracy is 100% here, so Pseudo-T and Pseudo-D produce the same sharpened labels.
    assert table.query("level == 'clip' & method != 'pseudo-t'")["ece"].is_unique
    tmc_rows = [line.split() for line in output.splitlines() if line.startswith("tmc ") and "±" in line]
    assert float(tmc_rows[0][5]) == pytest.approx(
        table.query("method == 'tmc' & level == 'clip'")["ece"].mean(), abs=1e-3
    )


def test_tmc_bundle_is_exported_and_restores_for_training(two_class_dataset, tmp_path):
    run_demur_train(
        "echo",
        two_class_dataset,
        "--out",
        tmp_path / "tmc",
        *FAST_OPTIONS,
        *TWO_CLASSES,
        "--epochs",
        8,
        "--method",
        "tmc",
    )
    assert Predictor(tmp_path / "tmc", "cpu").tasks[-1].card.name == "tmc-resnet-small"
    noise = torch.rand(4, 1, 64, 64, generator=torch.Generator().manual_seed(0)) * 255
    checkpoint = load_checkpoint(tmp_path / "tmc")
    network = checkpoint.restore_network(EchoTrainingTask().build_network(checkpoint.card))
    assert network(noise)["logits"][:, :2].min() >= 0  # no alpha is below 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (FAST_OPTIONS, "row 2, column 'label': 'Shut Valve' is not one of normal, early, significant"),
        ((*FAST_OPTIONS, *TWO_CLASSES, "--class", "torn"), "is labelled torn"),
        ((*FAST_OPTIONS, *TWO_CLASSES, "--subgroup", "sex"), "has no column 'sex'"),
        (("--recipe", "small", *TWO_CLASSES), "only the recipes for stills"),
    ],
)
def test_invalid_run_is_rejected_before_training(two_class_dataset, tmp_path, options, cause):
    assert cause in run_demur_train("echo", two_class_dataset, "--out", tmp_path / "echo", *options, succeeds=False)
    assert not list(tmp_path.iterdir())
