"""Echo metrics in docs/echo.md that no training report has: `python -m benchmarks.echo_metrics --help`."""

from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import typer

from demur.imaging.reader import read_image
from demur.schemas.model_card import EchoCalibration
from demur.schemas.preprocessing import ClipPreprocessing
from demur.schemas.results import ABSTAIN, EchoResult
from demur.tasks.echo.fusion import fuse_calibrated
from demur_training.datasets.labels import GRADES
from demur_training.echo.calibration import DEFAULT_ERROR, CalibrationStudy, calibrate_studies
from demur_training.echo.report import compute_study_metrics
from demur_training.echo.simulator.anatomy import VIEWS, Valve
from demur_training.echo.simulator.studies import OTHER_VIEWS, encode_dicom, simulate_clip
from demur_training.evaluation.metrics import MetricValues
from tests.servers import run_server

TMED_MODELS = ("FS", "MixMatch", "PretrainedMixMatch")
_OTHER_VIEW_CLIP_COUNT = 20

app = typer.Typer(add_completion=False)


def read_tmed_studies(path: Path) -> list[CalibrationStudy]:
    """Return one study per patient, from the images that the TMED model classified as parasternal."""
    table = pd.read_csv(path).query("p_other < p_plax or p_other < p_psax")
    columns = ["p_none", "p_mild_moderate", "p_severe"]
    return [
        CalibrationStudy(rows[columns].to_numpy(), rows["label"].iloc[0], name)
        for name, rows in table.groupby("patient")
    ]


def compute_fusion_metrics(directory: Path, draws: int) -> pd.DataFrame:
    """Return test metrics, calibrated on validation and averaged over the models. Small studies are subsampled."""
    rows = []
    rng = np.random.default_rng(0)
    for model in TMED_MODELS:
        calibration = calibrate_studies(read_tmed_studies(directory / f"val_{model}.csv"), DEFAULT_ERROR)
        test = read_tmed_studies(directory / f"test_{model}.csv")
        for size in (3, 8, None):
            sampled_studies = [
                CalibrationStudy(rng.permutation(study.clips)[:size], study.grade, study.patient)
                for study in test * (draws if size else 1)
            ]
            rows += [
                {"images": str(size or "all"), **metrics} for metrics in _score_fusions(sampled_studies, calibration)
            ]
    return pd.DataFrame(rows).groupby(["fusion", "images"]).mean()


def _score_fusions(studies: list[CalibrationStudy], calibration: EchoCalibration) -> Iterator[dict[str, str | float]]:
    true_grades = np.array([study.grade for study in studies])
    gradings = [fuse_calibrated(study.clips, calibration) for study in studies]
    fusions = {
        "worst case": (np.array([grading.worst_case for grading in gradings]), [False] * len(studies)),
        "calibrated": (
            np.array([grading.probabilities for grading in gradings]),
            [bool(grading.abstention) for grading in gradings],
        ),
    }
    for name, (probabilities, abstains) in fusions.items():
        forced = probabilities.argmax(axis=1)
        metrics = compute_study_metrics(true_grades, np.where(abstains, len(GRADES), forced), probabilities)
        yield {"fusion": name, **metrics, "normal_kept": np.mean(forced[true_grades == 0] == 0)}


def compute_served_metrics(client: httpx.Client, directory: Path, crowded: int) -> MetricValues:
    """Post each simulated study and return the metrics. The first `crowded` are reposted with 20 other views."""
    true_grades = []
    results = []
    unchanged = []
    rng = np.random.default_rng(0)
    for index, (patient, rows) in enumerate(pd.read_csv(directory / "manifest.csv").groupby("patient_id", sort=False)):
        clips = [(directory / file).read_bytes() for file in rows["file"]]
        true_grades.append(GRADES.index(rows["label"].iloc[0]))
        results.append(_post_study(client, clips))
        if index < crowded:
            views = rng.choice(OTHER_VIEWS, _OTHER_VIEW_CLIP_COUNT)
            other_view_clips = [
                encode_dicom(simulate_clip(view, None, rng.uniform(55, 105), patient, rng)) for view in views
            ]
            unchanged.append(_post_study(client, other_view_clips + clips).severity == results[-1].severity)
    answers = np.array([[*GRADES, ABSTAIN].index(result.severity) for result in results])
    probabilities = np.array(
        [[(result.probabilities or {}).get(name, np.nan) for name in GRADES] for result in results]
    )
    return {
        **compute_study_metrics(np.array(true_grades), answers, probabilities),
        "unchanged_by_other_views": np.mean(unchanged),
    }


def _post_study(client: httpx.Client, clips: list[bytes]) -> EchoResult:
    (result,) = client.post("/predict", files=[("file", clip) for clip in clips]).raise_for_status().json()["results"]
    return EchoResult.model_validate(result)


def measure_period_errors(clips: int, seed: int) -> pd.Series:
    """Return the relative period error per clip, for all views at 45 to 150 bpm. An undetected period scores 1."""
    rng = np.random.default_rng(seed)
    errors = {}
    for rate, view in zip(np.linspace(45, 150, clips), np.resize(list(VIEWS), clips), strict=True):
        clip = simulate_clip(view, Valve(rng.uniform(0, 2)), rate, "one", rng)
        del clip.HeartRate
        period_ms = read_image(encode_dicom(clip), ClipPreprocessing(frames=16, size=64)).period_ms or 0
        errors[rate] = abs(period_ms * rate / 60_000 - 1)
    return pd.Series(errors)


@app.command()
def fusion(predictions: Path, draws: int = 400) -> None:
    """Evaluate fusion and the study calibrator on the per-image predictions of three real TMED models."""
    typer.echo(compute_fusion_metrics(predictions, draws).round(3).to_string())


@app.command()
def served(studies: Path, crowded: int = 50) -> None:
    """Evaluate the shipped model through /predict, on a directory that `demur-train simulate-echo` wrote."""
    with run_server() as client:
        typer.echo(pd.Series(compute_served_metrics(client, studies, crowded)).round(3).to_string())


@app.command()
def period(clips: int = 300, seed: int = 11) -> None:
    """Evaluate cardiac period detection from pixels, on simulated clips."""
    errors = measure_period_errors(clips, seed)
    typer.echo(
        f"Within 10%: {(errors <= 0.1).sum()} of {clips}. Median {errors.median():.1%}, worst {errors.max():.1%}."
    )


if __name__ == "__main__":
    app()
