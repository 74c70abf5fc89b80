"""The study-level targets, measured by the benchmark code that the docs use."""

from functools import cache

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.echo_metrics import (
    TMED_MODELS,
    compute_fusion_metrics,
    compute_served_metrics,
    measure_period_errors,
    read_tmed_studies,
)
from demur.bundles.loading import load_bundle
from demur.tasks.echo.fusion import fuse_by_mean, fuse_calibrated
from demur_training.echo.calibration import CalibrationStudy, calibrate_studies
from demur_training.echo.simulator.studies import simulate_studies


def test_on_real_predictions_the_calibrator_keeps_the_normal_patients_that_the_worst_case_loses(real_data):
    metrics = compute_fusion_metrics(real_data / "tmed-predictions", draws=200)
    calibrated = metrics.loc["calibrated"]
    assert metrics.loc[("worst case", "all"), "normal_kept"] < 0.5
    assert calibrated.loc["all", "balanced_accuracy_forced"] >= 0.88
    assert calibrated.loc["all", "ece"] <= 0.1
    assert calibrated.loc[["3", "8", "all"], "normal_kept"].min() >= 0.9
    assert calibrated["worst_answered_normal"].max() <= 0.02


def test_one_clearly_stenotic_image_among_twenty_of_a_real_normal_patient_is_never_answered_normal(real_data):
    answers = set()
    for model in TMED_MODELS:
        calibration = calibrate_studies(read_tmed_studies(real_data / f"tmed-predictions/val_{model}.csv"), error=0.05)
        for study in read_tmed_studies(real_data / f"tmed-predictions/test_{model}.csv"):
            if study.grade == 0:
                grading = fuse_calibrated(
                    np.vstack([np.resize(study.clips, (19, 3)), [[0.05, 0.15, 0.8]]]), calibration
                )
                answers.add(grading.abstention or grading.grade)
    assert "conflicting_clips" in answers
    assert 0 not in answers


def make_synthetic_studies(rng, grades, signal):
    """Return 40 studies whose clips favour the study's grade by `signal`. A fifth show a random grade."""
    studies = []
    for number, grade in enumerate(rng.integers(grades, size=40)):
        clip_grades = np.where(rng.random(rng.integers(1, 25)) < 0.2, rng.integers(grades), grade)
        clips = np.array([rng.dirichlet(1 + signal * np.eye(grades)[clip_grade]) for clip_grade in clip_grades])
        studies.append(CalibrationStudy(clips, grade, str(number)))
    return studies


@cache
def get_fusion(source):
    """Return the number of grades and a fusion function: the shipped one, the mean, or a synthetic fit."""
    if source == "mean":
        return 3, lambda clips: fuse_by_mean([clips])
    calibration = load_bundle("echo").card.calibration
    if source != "shipped":
        calibration = calibrate_studies(
            make_synthetic_studies(np.random.default_rng(source), 2 + source, signal=6), error=0.3
        )
    return len(calibration.calibrator.bias) + 1, lambda clips: fuse_calibrated(clips, calibration)


@settings(max_examples=300)
@given(st.sampled_from(["shipped", "mean", 0, 1, 2]), st.integers(0, 10**6))
def test_worse_clips_never_turn_an_answered_grade_into_a_better_one(source, seed):
    (grades, fuse) = get_fusion(source)
    rng = np.random.default_rng(seed)
    leaning = 0.3 + 9 * np.eye(grades)[rng.integers(grades)]
    clips = rng.dirichlet(leaning, rng.integers(1, 32))
    answered = []
    for _ in range(12):
        if (grading := fuse(clips)).abstention is None:
            answered.append(grading.grade)
            assert grading.grade > 0 or clips[:, -1].max() < 0.8
        if rng.random() < 0.5:
            clip = rng.integers(len(clips))
            (better, worse) = np.sort(rng.choice(grades, 2, replace=False))
            moved = clips[clip, better] * rng.random()
            clips[clip, [better, worse]] += -moved, moved
        else:
            clips = np.vstack([clips, np.diff(clips.cumsum(axis=1).min(axis=0), prepend=0)])
    assert answered == sorted(answered)


def test_uninformative_scores_always_abstain():
    calibration = calibrate_studies(make_synthetic_studies(np.random.default_rng(0), 3, signal=0), error=0.9)
    assert "no better than chance" in calibration.caveat
    assert fuse_calibrated(np.array([[0.0, 0.0, 1.0]]), calibration).abstention


def test_the_calibrator_takes_two_classes():
    studies = [
        CalibrationStudy(np.array([[[0.9, 0.1], [0.2, 0.8]][number % 2]] * 3), number % 2, str(number))
        for number in range(20)
    ]
    calibration = calibrate_studies(studies, error=0.05)
    gradings = [fuse_calibrated(study.clips, calibration) for study in studies[:2]]
    assert [(grading.grade, grading.abstention) for grading in gradings] == [(0, None), (1, None)]


def test_shipped_model_meets_its_targets_on_new_studies_with_or_without_other_views(server, tmp_path):
    """Scored against the simulator's labels. Its grades overlap, so 24 studies are too few to measure 0.9."""
    simulate_studies(tmp_path, studies=72, seed=901)
    metrics = compute_served_metrics(server, tmp_path, crowded=3)
    assert metrics["coverage"] >= 0.8
    assert metrics["balanced_accuracy_answered"] >= 0.9
    assert metrics["unchanged_by_other_views"] == 1


def test_the_period_is_within_a_tenth_in_every_view():
    assert measure_period_errors(clips=20, seed=3).max() <= 0.1
