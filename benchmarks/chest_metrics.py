"""Chest metrics in docs/models.md that no training report has: `python -m benchmarks.chest_metrics --help`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import typer

from demur import Predictor
from demur.imaging.reader import read_image
from demur.inference.job import Job
from demur.schemas.options import PredictOptions
from demur.schemas.screening import NOT_A_CHEST, REJECTION_REASONS, ImageFault
from demur_training.augmentation import artefacts, frames, postprocessing
from demur_training.chest.screening import EXAMPLES_FILE, ScreeningExamples, ScreeningSources, fit_screening
from demur_training.datasets.splits import assign_patient_folds
from tests.samples import encode_image, make_dicom

app = typer.Typer(add_completion=False)

REPROCESSING_TRANSFORMS = {
    "gamma 0.7": partial(postprocessing.apply_gamma, exponent=0.7),
    "gamma 1.4": partial(postprocessing.apply_gamma, exponent=1.4),
    "unsharp mask": partial(postprocessing.apply_unsharp_mask, sigma_px=2, amount=1),
    "CLAHE": partial(postprocessing.apply_clahe, clip_limit=2, tiles=8),
    "JPEG at 50": partial(postprocessing.apply_jpeg_compression, quality=50),
}
PARTIAL_IMAGE_TRANSFORMS = {
    "top 60%": (ImageFault.BASES_CUT_OFF, lambda radiograph, _: radiograph[: len(radiograph) * 3 // 5]),
    "upper half": (ImageFault.BASES_CUT_OFF, lambda radiograph, _: radiograph[: len(radiograph) // 2]),
    "lower half": (ImageFault.APICES_CUT_OFF, lambda radiograph, _: radiograph[len(radiograph) // 2 :]),
    "left half": (ImageFault.ONE_LUNG, lambda radiograph, _: radiograph[:, : radiograph.shape[1] // 2]),
    "right half": (ImageFault.ONE_LUNG, lambda radiograph, _: radiograph[:, radiograph.shape[1] // 2 :]),
    "two radiographs": (ImageFault.SEVERAL_RADIOGRAPHS, lambda radiograph, other: np.hstack([radiograph, other])),
}


def read_grayscale(path: Path) -> np.ndarray:
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)


def load_radiologist_set(data: Path) -> list[np.ndarray]:
    return [read_grayscale(path) for path in sorted((data / "nih-radiologists/images").iterdir())]


def add_even_border(radiograph: np.ndarray, rng: np.random.Generator) -> bytes:
    return encode_image(
        np.pad(radiograph, rng.integers(20, 110), constant_values=rng.choice([0, 255, rng.integers(256)]))
    )


def add_uneven_border(radiograph: np.ndarray, rng: np.random.Generator) -> bytes:
    widths = rng.integers(10, 160, (2, 2)) * (rng.random((2, 2)) < 0.75)
    return encode_image(np.pad(radiograph, widths, constant_values=rng.choice([0, 255, rng.integers(256)])))


def add_shutter(radiograph: np.ndarray, rng: np.random.Generator) -> bytes:
    """Return a DICOM file with noise outside a rectangular shutter, so only the tags can crop it."""
    top, left = rng.integers(20, 110, 2).tolist()
    canvas = rng.integers(256, size=np.add(radiograph.shape, 130), dtype=np.uint8)
    canvas[top : top + radiograph.shape[0], left : left + radiograph.shape[1]] = radiograph
    return make_dicom(
        canvas,
        ShutterShape="RECTANGULAR",
        ShutterUpperHorizontalEdge=top + 1,
        ShutterLowerHorizontalEdge=top + radiograph.shape[0],
        ShutterLeftVerticalEdge=left + 1,
        ShutterRightVerticalEdge=left + radiograph.shape[1],
    )


def predict_decisions(predictor: Predictor, files: list[bytes]) -> np.ndarray:
    """Return the decisions as a (files, findings) array of strings."""
    return np.array(
        [[str(verdict.decision) for verdict in predictor.predict(file).results[0].findings.values()] for file in files]
    )


def compare_decisions(before: np.ndarray, after: np.ndarray) -> tuple[float, int]:
    """Return the fraction of unchanged decisions, and the count of answers that became a different answer."""
    is_reversed = (before != after) & (before != "abstain") & (after != "abstain")
    return float(np.mean(before == after)), int(np.sum(is_reversed))


def screen_images(predictor: Predictor, radiographs: list[np.ndarray]) -> pd.DataFrame:
    """Return the screening heads' result for each image, without the minimum size check."""
    task = predictor.tasks[0]
    images = (read_image(encode_image(radiograph), *task.preprocessings) for radiograph in radiographs)
    return pd.DataFrame([vars(task.infer_image("", image, PredictOptions(), Job()).screening) for image in images])


def print_rate(name: str, mask: pd.Series[bool] | np.ndarray, description: str, suffix: str = "") -> None:
    print(f"  {name:<34}{np.sum(mask):>4} of {len(mask):<4} {np.mean(mask):6.1%} {description}{suffix}", flush=True)


@app.command("steadiness")
def measure_consistency(data: Path, bundle: str = "chest", every: int = 1) -> None:
    """Measure decision consistency on the radiologists' set under reprocessing, borders and shutters."""
    radiographs = load_radiologist_set(data)[::every]
    rng = np.random.default_rng(0)
    transforms: dict[str, Callable[[np.ndarray], bytes]] = {
        **{
            name: lambda radiograph, transform=transform: encode_image(transform(radiograph))
            for name, transform in REPROCESSING_TRANSFORMS.items()
        },
        **{
            transform.__name__.removeprefix("add_"): partial(transform, rng=rng)
            for transform in (add_even_border, add_uneven_border, add_shutter)
        },
    }
    with Predictor(bundle) as predictor:
        before = predict_decisions(predictor, [encode_image(radiograph) for radiograph in radiographs])
        for name, transform in transforms.items():
            after = predict_decisions(predictor, [transform(radiograph) for radiograph in radiographs])
            unchanged, reversals = compare_decisions(before, after)
            first_five = compare_decisions(before[:, :5], after[:, :5])[0]
            print(
                f"  {name:<16}{unchanged:6.1%} kept ({first_five:.1%} of the first five), {reversals} reversed",
                flush=True,
            )


def tilt_radiograph(radiograph: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    degrees = rng.choice([-1, 1]) * rng.uniform(18, 24)
    return frames.apply_transform(frames.sample_affine(rng, len(radiograph), degrees, 1, 0), radiograph)


@app.command("artefacts")
def measure_artefacts(data: Path, bundle: str = "chest") -> None:
    """Count the radiologists' normal images that an artefact turns abnormal."""
    table = pd.read_csv(data / "nih-radiologists/all-findings.csv").query("Abnormal == 0")
    radiographs = [read_grayscale(data / "nih-radiologists" / file) for file in table["file"]]
    rng = np.random.default_rng(0)
    transforms = {
        "photograph of a screen": artefacts.simulate_screen_photograph,
        "drawn marks": artefacts.draw_annotations,
        "tilt of 18 to 24 degrees": tilt_radiograph,
    }
    with Predictor(bundle) as predictor:

        def is_abnormal(radiograph: np.ndarray) -> bool:
            return predictor.predict(encode_image(radiograph)).results[0].triage.decision == "abnormal"

        not_abnormal = [radiograph for radiograph in radiographs if not is_abnormal(radiograph)]
        for name, transform in transforms.items():
            print_rate(name, np.array([is_abnormal(transform(image, rng)) for image in not_abnormal]), "abnormal")


@app.command("indiana")
def measure_indiana(data: Path, bundle: str = "chest") -> None:
    """Count Indiana's frontal and lateral images that pass screening."""
    with Predictor(bundle) as predictor:
        for view in ("frontal", "lateral"):
            paths = sorted((data / "indiana" / view).iterdir())
            results = screen_images(predictor, [read_grayscale(path) for path in paths])
            print_rate(f"Indiana, {view}", results["rejection_reason"].isna(), "accepted")


@app.command("screening")
def measure_screening(data: Path, bundle: str = "chest", photographs: Path | None = None, every: int = 1) -> None:
    """Measure the domain, child and AP heads on held-out images without DICOM tags."""
    radiographs = load_radiologist_set(data)
    table = pd.read_csv(data / "nih/labels.csv").query("split == 'val'")
    with Predictor(bundle) as predictor:

        def screen(images: list[np.ndarray]) -> pd.DataFrame:
            return screen_images(predictor, images).assign(judged=lambda rows: rows["rejection_reason"].isna())

        def print_acceptance(name: str, results: pd.DataFrame) -> None:
            print_rate(
                name,
                results["judged"],
                "accepted",
                f"; {results['is_child'].sum()} as children, {results['is_ap'].sum()} as AP",
            )

        print_acceptance("the radiologists' set", screen(radiographs))
        for name in ("covid", "medpix", "children"):
            results = screen([read_grayscale(path) for path in sorted((data / "other-hospitals" / name).iterdir())])
            print_acceptance(f"other-hospitals/{name}", results)
        print_rate("other-hospitals/children", ~results["judged"] | results["is_child"], "abstained on")
        for name, (fault, transform) in PARTIAL_IMAGE_TRANSFORMS.items():
            results = screen([transform(*pair) for pair in zip(radiographs[::4], radiographs[1::4], strict=False)])
            print_rate(
                name,
                results["judged"],
                "judged",
                f"; {(results['rejection_reason'] == REJECTION_REASONS[fault]).sum()} with the expected reason",
            )
        if photographs:
            images = [read_grayscale(path) for path in sorted(photographs.iterdir()) if path.suffix in (".png", ".jpg")]
            views = [view for image in images for view in (image, image[:, ::-1], *np.array_split(image, 2, axis=1))]
            print_rate("grey photographs", screen(views)["judged"], "judged")
        groups = {
            "NIH adults, PA": table.query("age >= 18 and view == 'PA'")[::every],
            "NIH adults, AP": table.query("age >= 18 and view == 'AP'")[::every],
            "NIH children under 10": table.query("age < 10"),
            "NIH children of 10 to 13": table.query("10 <= age < 14"),
            "NIH children of 14 to 17": table.query("14 <= age < 18"),
        }
        for name, rows in groups.items():
            results = screen([read_grayscale(data / "nih" / file) for file in rows["file"]])
            print_acceptance(name, results)
            print_rate(
                "", ~results["judged"] | results["is_child"] | results["is_ap"], "without a verdict on cardiomegaly"
            )


@app.command("negatives")
def measure_negatives(data: Path, work: Path) -> None:
    """Cross-validate the screening heads on real negatives in five folds. WORK is the training work directory."""
    examples = ScreeningExamples.load(work / EXAMPLES_FILE)
    rows = examples.rows
    folds = assign_patient_folds(examples.rows["source"], 5)
    rejection_reasons = pd.Series(NOT_A_CHEST, rows.index, object)
    is_real = (
        rows["source"].isin(ScreeningSources.from_directories(data / "not-frontal-chest", None).negatives).to_numpy()
    )
    for fold in range(5):
        heads = fit_screening(examples.select_rows(folds != fold))
        held_out = is_real & (folds == fold)
        rejection_reasons[held_out] = [
            heads.screen(features).rejection_reason for features in examples.features[held_out]
        ]
    kinds = rows["source"][is_real].map(lambda file: Path(file).parent.name)
    for (changed, kind), results in rejection_reasons[is_real].groupby([rows["changed"][is_real], kinds]):
        print_rate(f"{kind}{', reframed and reprocessed' if changed else ''}", results.isna(), "judged")


if __name__ == "__main__":
    app()
