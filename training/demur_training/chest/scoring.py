"""Runs a chest bundle's network on a data set."""

import hashlib
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import read_image
from demur.inference.job import Job
from demur.schemas.model_card import ChestCalibration, ChestCard
from demur.schemas.options import PredictOptions
from demur.schemas.results import TRIAGE
from demur.tasks.chest.scores import RadiographScores
from demur.tasks.chest.task import ChestTask
from demur_training.chest.calibration_cases import VerdictRole
from demur_training.chest.tables import ChestSet
from demur_training.datasets.cohort import Cohort, add_cohort_columns
from demur_training.datasets.files import map_files
from demur_training.datasets.labels import MISSING
from demur_training.datasets.pixel_fingerprints import compute_perceptual_hash
from demur_training.datasets.splits import sort_by_fingerprint

ABNORMAL = "abnormal"  # the column, and the logit if there is one, that triage is fitted on
FLAGS = ("pneumothorax", "mass", "nodule")


@dataclass(frozen=True)
class ScoredChestSet:
    """A data set with the network's outputs for each image."""

    data: ChestSet
    scores: list[RadiographScores]  # for each image
    unproven: frozenset[str] = frozenset()  # as a `Cohort` has them
    unknown_ppv: frozenset[str] = frozenset()
    other_sites: tuple[ScoredChestSet, ...] = ()  # they bound the thresholds, and shape no probability map
    previous: ChestCalibration | None = None  # the source bundle's, from which every cross-validation fold starts

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> ScoredChestSet:
        rows = sort_by_fingerprint(cohort.rows)
        labels = pd.DataFrame(list(rows["labels"]), rows.index).fillna(MISSING).astype(np.int8)
        data = ChestSet(cohort.name, rows, labels.rename(columns=get_label_column), pd.DataFrame(index=rows.index))
        return cls(data, list(rows["item"]), cohort.unproven, cohort.unknown_ppv)

    def select_rows(self, mask: NDArray[np.bool_]) -> ScoredChestSet:
        return replace(self, data=self.data.select_rows(mask), scores=list(compress(self.scores, mask)))

    @property
    def studies(self) -> ScoredChestSet:
        """The first radiograph of each case, which carries the case's labels."""
        return self.select_rows(~self.data.rows["case"].duplicated().to_numpy())

    @property
    def is_seen(self) -> NDArray[np.bool_]:
        """The mask of images whose patient was part of the source bundle's calibration."""
        rows = self.data.rows
        return rows["seen"].to_numpy(bool) if "seen" in rows else np.zeros(len(rows), bool)

    @property
    def is_partly_hidden(self) -> NDArray[np.bool_]:
        """The mask of images in which part of a lung is out of view."""
        return np.array([scores.anatomy.hidden_detail is not None for scores in self.scores], bool)

    def mark_seen(self, is_seen_file: NDArray[np.bool_]) -> ScoredChestSet:
        """Return a copy whose `is_seen` holds for every patient with a file in the mask `is_seen_file`."""
        rows = self.data.rows
        seen = rows["patient"].isin(rows.loc[is_seen_file, "patient"])
        return replace(self, data=replace(self.data, rows=rows.assign(seen=seen)))

    def stack_output(self, output: str) -> NDArray[np.float64]:
        return np.array([scores.outputs[output] for scores in self.scores], dtype=np.float64)

    def get_headers(self) -> list[ImageHeader]:
        ages = self.data.rows["age"]
        views = self.data.rows["view"]
        return [
            ImageHeader(age_years=None if pd.isna(age) else age, view=view or None)
            for age, view in zip(ages, views, strict=True)
        ]

    def get_ratios(self) -> NDArray[np.float64]:
        """Return each image's cardiothoracic ratio, or NaN where the service gives none."""
        pairs = zip(self.scores, self.get_headers(), strict=True)
        return np.array([scores.get_ratio(header) for scores, header in pairs], dtype=np.float64)

    def get_labels(self, names: list[str]) -> NDArray[np.int8]:
        """Return the (images, names) labels, with MISSING where the table has no column."""
        return self.data.labels.reindex(columns=list(map(get_label_column, names)), fill_value=MISSING).to_numpy(
            np.int8, True
        )

    def get_votes(self, names: list[str]) -> NDArray[np.float64]:
        return self.data.get_vote_array(tuple(map(get_label_column, names)))


def get_label_column(name: str) -> str:
    return ABNORMAL if name == TRIAGE else name


def score_dataset(task: ChestTask, data: ChestSet, *, heat_maps: bool = False) -> ScoredChestSet:
    """Run `task` on every image, each as its own case. DICOM tags supply an age or a view that the table lacks."""
    options = PredictOptions(heat_maps=heat_maps)
    rows = sort_by_fingerprint(data.rows)

    def score_file(file: bytes) -> tuple[RadiographScores, ImageHeader, bytes, bytes]:
        image = read_image(file, *task.preprocessings)
        assert isinstance(image, Radiograph)  # the preparations are for nothing else
        scores = task.infer_image("", image, options, Job())
        digest = hashlib.sha256(image.pixels.tobytes()).digest()
        return scores, replace(image.header, tags=()), digest, compute_perceptual_hash(image.pixels)

    scores, headers, digests, hashes = zip(*map_files(list(rows["file"]), score_file, "Scoring"), strict=True)
    rows = add_cohort_columns(rows, rows["file"], headers).assign(digest=digests, perceptual_hash=hashes)
    return ScoredChestSet(
        ChestSet(data.name, rows, data.labels.loc[rows.index], data.votes.loc[rows.index]), list(scores)
    )


def get_verdict_roles(card: ChestCard, more_findings: tuple[str, ...] = ()) -> dict[str, VerdictRole]:
    """Return the role of every verdict that a calibration can fit for this network, given its labels."""
    network = card.network
    previous = card.calibration
    if unknown := [name for name in more_findings if name not in network.labels]:
        raise DataError(f"The network has no output {', '.join(unknown)}. It has: {', '.join(network.labels)}.")
    findings = [*network.findings, *(previous.findings if previous else ()), *more_findings]
    flags = [name for name in FLAGS if name in network.labels and name not in findings]
    return {
        **dict.fromkeys(findings, VerdictRole.FINDING),
        **dict.fromkeys(flags, VerdictRole.FLAG),
        TRIAGE: VerdictRole.TRIAGE,
    }
