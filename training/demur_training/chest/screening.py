"""Fits a chest bundle's screening heads: the domain guard, one head per fault, and the child and AP heads."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray
from rich.progress import track
from sklearn.linear_model import LogisticRegression

from demur.atomic import replace_atomically
from demur.errors import DataError
from demur.inference.engine import Engine
from demur.schemas.screening import ImageFault, LinearHead, ScreeningHeads
from demur_training.augmentation.postprocessing import GreyImage
from demur_training.chest import synthetic
from demur_training.chest.images import read_pixels
from demur_training.chest.synthetic import NOT_CHEST, VALID_CHEST
from demur_training.chest.tables import ChestSet
from demur_training.datasets.files import map_files
from demur_training.datasets.splits import assign_patient_folds
from demur_training.guard import build_head, compute_feature_scale, fit_feature_classifier
from demur_training.regression import LinearModel

EXAMPLES_FILE = "screening.npz"
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".dcm")
_MAX_ADULTS = 1_200
_MAX_CHILDREN = 300  # from the table, and again from --children
_MAX_NEGATIVES = 400  # lateral chests, and again other negatives
_MIN_IMAGES = 10  # per class
_TOTAL_LATERAL_VERSIONS = 260
_NEGATIVE_VERSIONS = 3  # per image
_BEDSIDE_VERSIONS = 2  # per chest
# Between these ages a chest may look like a child's or an adult's, so it has no label.
_CHILD_AGE_LIMIT = 14
_MIN_ADULT_AGE = 20
_MIN_ODDS_TO_ACCEPT = 2.5
_INVERSE_PENALTY = 100  # per feature
_LATERAL_FALSE_POSITIVE_RATE = 0.002
_CHILD_FALSE_POSITIVE_RATE = 0.012
_AP_FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class ScreeningExamples:
    """The features and labels on which the screening heads are fitted."""

    features: NDArray[np.float32]  # (examples, features)
    rows: pd.DataFrame  # kind, source (a patient or a file), changed, and child and ap as 1, 0 or NaN

    def select_rows(self, mask: NDArray[np.bool_] | pd.Series[bool]) -> ScreeningExamples:
        return ScreeningExamples(self.features[np.asarray(mask)], self.rows[np.asarray(mask)])

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary_path:
            np.savez(temporary_path, features=self.features, rows=self.rows.to_json(orient="records"))

    @classmethod
    def load(cls, path: Path) -> ScreeningExamples:
        with np.load(path) as saved:
            rows = pd.DataFrame(json.loads(str(saved["rows"])))
            return cls(saved["features"], rows.astype({"child": float, "ap": float}))


@dataclass(frozen=True)
class ScreeningSources:
    """The files, besides the training images, that the heads are fitted on."""

    negatives: list[str]  # not frontal chests; those in a directory named `lateral` are lateral chests
    children: list[str]  # frontal chests

    @classmethod
    def from_directories(cls, negatives: Path, children: Path | None) -> ScreeningSources:
        """Return the image files in the directories `negatives` and `children`, recursively."""
        return cls(_list_images(negatives), _list_images(children) if children else [])

    @property
    def laterals(self) -> list[str]:
        return [file for file in self.negatives if _is_lateral(file)]

    @property
    def non_chests(self) -> list[str]:
        return [file for file in self.negatives if not _is_lateral(file)]

    def require_minimum_size(self, train: ChestSet) -> None:
        """Raise `DataError` unless every head can be fitted.

        A bundle that lacked a head would give verdicts on images that the shipped bundle rejects.
        """
        ages = train.rows["age"]
        views = train.rows["view"]
        counts = {
            "children": (ages < _CHILD_AGE_LIMIT).sum() + len(self.children),
            "adults with an age": (ages >= _MIN_ADULT_AGE).sum(),
            **{f"{view} radiographs": ((views == view) & ~(ages < _CHILD_AGE_LIMIT)).sum() for view in ("PA", "AP")},
            "lateral chests": len(self.laterals),
        }
        if shortages := [f"{count} {name}" for name, count in counts.items() if count < _MIN_IMAGES]:
            raise DataError(
                f"--negatives requires at least {_MIN_IMAGES} images of each class, but there are "
                f"{' and '.join(shortages)}. Without --negatives, the shipped network screens the images."
            )


def get_child_and_ap_labels(rows: pd.DataFrame) -> NDArray[np.float64]:
    """Return (rows, 2): whether each radiograph is a child's and whether it is AP, as 1, 0 or NaN."""
    ages = rows["age"].to_numpy(float)
    is_child = np.select([ages < _CHILD_AGE_LIMIT, ages >= _MIN_ADULT_AGE], [1, 0], np.nan)
    return np.column_stack([is_child, rows["view"].map({"AP": 1, "PA": 0}).to_numpy(float)])


def _is_lateral(file: str) -> bool:
    return Path(file).parent.name.lower() == ImageFault.LATERAL


def _list_images(directory: Path) -> list[str]:
    files = sorted(str(path) for path in directory.rglob("*") if path.suffix.lower() in _IMAGE_SUFFIXES)
    if len(files) < _MIN_IMAGES:
        raise DataError(
            f"{directory} holds {len(files)} images ({', '.join(_IMAGE_SUFFIXES)}); the minimum is {_MIN_IMAGES}."
        )
    return files


def make_examples(
    train: ChestSet, sources: ScreeningSources, engine: Engine, size: int, seed: int
) -> ScreeningExamples:
    """Return the network's features for real and synthetic images of every class."""
    collector = _ExampleCollector(engine, size)
    chests = _select_chests(train.rows, size)
    rng = np.random.default_rng(seed)
    collector.add_chests(chests, rng)
    collector.add_children(sources.children, rng)
    collector.add_negatives(sources, rng)
    for version in range(1, _BEDSIDE_VERSIONS + 1):
        collector.add_bedside_chests(chests, np.random.default_rng([seed, version]))
    collector.add_textures(len(chests) // 3, np.random.default_rng([seed, _BEDSIDE_VERSIONS + 1]))
    return collector.collect()


class _ExampleCollector:
    """Submits images to the engine, and keeps a row of labels for each."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        self._size = size
        self._futures: list[Any] = []
        self._rows: list[tuple[str, str, bool, float, float]] = []

    def add_chests(self, chests: pd.DataFrame, rng: Generator) -> None:
        """Add each radiograph, a variation of every second one and of each child's, and one or two faults."""
        fault_generators = cycle(synthetic.FAULT_GENERATORS)
        labels = get_child_and_ap_labels(chests)
        previous = None
        for index, image in enumerate(self._read_images(list(chests["file"]), "chests")):
            row = chests.iloc[index]
            child, ap = labels[index]
            self._add(image, VALID_CHEST, row["patient"], is_changed=False, child=child, ap=ap)
            if index % 2 == 0 or child == 1:
                variant = synthetic.simulate_site_variation(image, rng)
                self._add(variant, VALID_CHEST, row["patient"], child=child, ap=ap)
            for _ in range(1 + index % 2):
                kind, generate = next(fault_generators)
                second = image if previous is None else previous
                self._add(generate(synthetic.reprocess(image, rng), second, rng), kind, row["patient"])
            previous = image

    def add_children(self, files: list[str], rng: Generator) -> None:
        files = _sample_files(files, _MAX_CHILDREN, rng)
        for index, image in enumerate(self._read_images(files, "children")):
            is_changed = index % 2 == 1
            example = synthetic.simulate_site_variation(image, rng) if is_changed else image
            self._add(example, VALID_CHEST, files[index], is_changed=is_changed, child=1)

    def add_negatives(self, sources: ScreeningSources, rng: Generator) -> None:
        """Add each lateral chest and each other negative, with variations."""
        others = _sample_files(sources.non_chests, _MAX_NEGATIVES, rng)
        laterals = _sample_files(sources.laterals, _MAX_NEGATIVES, rng)
        lateral_versions = max(2, _TOTAL_LATERAL_VERSIONS // len(laterals))
        groups = ((laterals, ImageFault.LATERAL, lateral_versions), (others, NOT_CHEST, _NEGATIVE_VERSIONS))
        for group_files, kind, version_count in groups:
            for index, image in enumerate(self._read_images(group_files, "negatives")):
                self._add(image, kind, group_files[index], is_changed=False)
                for _ in range(version_count - 1):
                    self._add(synthetic.simulate_site_variation(image, rng), kind, group_files[index])

    def add_bedside_chests(self, chests: pd.DataFrame, rng: Generator) -> None:
        """Add a portable version of each radiograph, every third with a fault. They have no view label."""
        fault_generators = cycle(synthetic.FAULT_GENERATORS)
        for index, image in enumerate(self._read_images(list(chests["file"]), "bedside chests")):
            bedside = synthetic.simulate_bedside(image, rng)
            patient = chests["patient"].iloc[index]
            if index % 3:
                self._add(synthetic.simulate_site_variation(bedside, rng), VALID_CHEST, patient)
            else:
                kind, generate = next(fault_generators)
                self._add(generate(synthetic.reprocess(bedside, rng), bedside, rng), kind, patient)

    def add_textures(self, count: int, rng: Generator) -> None:
        for index in range(count):
            self._add(synthetic.generate_texture(self._size, rng), NOT_CHEST, f"texture {index}")

    def collect(self) -> ScreeningExamples:
        """Wait for the engine, and return all examples."""
        futures = track(self._futures, "Screening: features", transient=True)
        features = np.array([future.result()["features"] for future in futures])
        return ScreeningExamples(
            features, pd.DataFrame(self._rows, columns=["kind", "source", "changed", "child", "ap"])
        )

    def _add(
        self,
        image: GreyImage,
        kind: str,
        source: str,
        *,
        is_changed: bool = True,
        child: float = np.nan,
        ap: float = np.nan,
    ) -> None:
        self._futures.append(self._engine.submit(synthetic.preprocess(image, self._size) if is_changed else image))
        self._rows.append((kind, source, is_changed, child, ap))

    def _read_images(self, files: list[str], description: str) -> Iterator[GreyImage]:
        return map_files(files, lambda content: read_pixels(content, self._size), f"Screening: {description}")


def _sample_files(files: list[str], max_count: int, rng: Generator) -> list[str]:
    return [files[index] for index in rng.permutation(len(files))[:max_count]]


def _select_chests(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return a sample of children and of adults. It favours high-resolution images, which the service receives."""
    sort_keys = rows["fingerprint"].rank(pct=True).to_numpy() * np.where(rows["source_px"] < size, 6, 1)
    rows = rows.assign(sort_key=sort_keys).sort_values("sort_key")
    is_child = rows["age"] < _CHILD_AGE_LIMIT
    return pd.concat([rows[is_child][:_MAX_CHILDREN], rows[~is_child][:_MAX_ADULTS]]).sort_values("fingerprint")


def fit_screening(examples: ScreeningExamples) -> ScreeningHeads:
    """Return all heads. The guard and each fault head give the log odds of a valid chest against one class."""
    models = _fit_class_models(examples)
    valid = models[VALID_CHEST]
    valid_features = examples.features[examples.rows["kind"] == VALID_CHEST]
    heads = {}
    for kind, model in models.items():
        contrast = LinearModel(valid.weights - model.weights, valid.bias - model.bias)
        threshold = np.log(_MIN_ODDS_TO_ACCEPT)
        if kind == ImageFault.LATERAL:
            # Few real laterals are available, so unseen ones score higher than the fitted ones. Frontal chests are
            # plentiful, and bound the threshold from their side.
            valid_scores = valid_features @ contrast.weights + contrast.bias
            threshold = max(threshold, np.quantile(valid_scores, _LATERAL_FALSE_POSITIVE_RATE))
        heads[kind] = build_head(contrast, threshold)
    return ScreeningHeads(
        guard=heads[NOT_CHEST],
        faults={fault: heads[fault] for fault in ImageFault if fault in heads},
        child=_fit_binary_head(examples, "child", _CHILD_FALSE_POSITIVE_RATE),
        ap=_fit_binary_head(examples.select_rows(examples.rows["child"] != 1), "ap", _AP_FALSE_POSITIVE_RATE),
    )


def _fit_class_models(examples: ScreeningExamples) -> dict[str, LinearModel]:
    """Return each class's logit from one multinomial logistic regression."""
    features = examples.features.astype(np.float64)
    mean = features.mean(axis=0)
    scale = compute_feature_scale(features)
    regression = LogisticRegression(alpha=features.shape[1] / _INVERSE_PENALTY, max_iter=2000)
    regression.fit((features - mean) * scale, examples.rows["kind"].to_numpy(str))
    return {
        kind: LinearModel(weights, bias - weights @ mean)
        for kind, weights, bias in zip(
            regression.classes_, regression.coef_ * scale, regression.intercept_, strict=True
        )
    }


def _fit_binary_head(examples: ScreeningExamples, column: str, false_positive_rate: float) -> LinearHead:
    """Return a head for `column`, whose threshold gives `false_positive_rate` on unchanged images, out of fold."""
    examples = examples.select_rows(examples.rows[column].notna())
    labels = examples.rows[column].to_numpy() == 1
    folds = assign_patient_folds(examples.rows["source"], 5)
    scores = np.zeros(len(labels))
    for fold in np.unique(folds):
        model = fit_feature_classifier(examples.features[folds != fold], labels[folds != fold])
        scores[folds == fold] = examples.features[folds == fold] @ model.weights + model.bias
    threshold = np.quantile(scores[~labels & ~examples.rows["changed"].to_numpy()], 1 - false_positive_rate)
    return build_head(fit_feature_classifier(examples.features, labels), threshold)
