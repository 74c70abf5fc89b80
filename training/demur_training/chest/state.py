"""What the steps of a chest recipe read and pass on."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from demur.labels.vocabulary import UNCERTAIN
from demur_training.chest.feature_distillation import TeacherOutputCache
from demur_training.chest.model.network import AduraNet, Ensemble, Teacher
from demur_training.chest.screening import ScreeningSources
from demur_training.chest.tables import ChestSet
from demur_training.chest.targets import ChestTargets, SplitLogits, apply_uncertain_policy, derive_evidence_labels
from demur_training.datasets.labels import UncertainPolicy, has_reader_disagreement

_MIN_HIGH_RESOLUTION_RATIO = 0.6  # of a file's shorter side to the network's input size


@dataclass(frozen=True)
class InitialChestModel:
    """The trained model that `--init` names."""

    ensemble: Ensemble
    labels: list[str]
    input_size: int


@dataclass(frozen=True)
class ChestTrainingData:
    """The images and label columns of a run."""

    train: ChestSet
    validation: ChestSet
    findings: tuple[str, ...]
    labels: tuple[str, ...]  # the findings, then the auxiliary labels
    input_size: int  # of the exported network
    uncertain: UncertainPolicy
    screening_sources: ScreeningSources | None  # if None, the shipped network screens the bundle's images

    @property
    def is_low_resolution(self) -> NDArray[np.bool_]:
        """A mask of the training images that are much smaller than `input_size`."""
        return np.asarray(self.train.rows["source_px"] < _MIN_HIGH_RESOLUTION_RATIO * self.input_size)

    def build_targets(self) -> ChestTargets:
        """Return the table's labels, with no derived label and no prior shift."""
        labels = apply_uncertain_policy(self.train.get_label_array(self.labels), self.uncertain)
        return ChestTargets(
            labels=labels,
            evidence_labels=labels[:, : len(self.findings)],
            prior_shifts=np.zeros(labels.shape, np.float32),
            is_low_resolution=self.is_low_resolution,
            validation_labels=self.validation.get_label_array(self.findings),
        )

    def build_evidence_labels(self, logits: SplitLogits | None) -> NDArray[np.int8]:
        """Return the evidence head's labels.

        A label is uncertain where the readers disagree. `logits` supply uncertain labels for findings that have none.
        """
        targets = self.build_targets()
        labels = targets.evidence_labels.copy()
        labels[has_reader_disagreement(self.train.get_vote_array(self.findings))] = UNCERTAIN
        return labels if logits is None else derive_evidence_labels(labels, logits, targets.validation_labels)

    def sample(self, max_count: int) -> ChestTrainingData:
        """Return the data with at most `max_count` images in each split."""
        return replace(
            self, train=sample_images(self.train, max_count), validation=sample_images(self.validation, max_count)
        )


@dataclass(frozen=True)
class ChestTrainingState:
    """The input and the output of every chest step. The tuples without a comment have one item per member."""

    data: ChestTrainingData
    targets: ChestTargets
    initial_model: InitialChestModel | None
    networks: tuple[AduraNet, ...] = ()
    teacher_outputs: tuple[TeacherOutputCache, ...] = ()
    teachers: tuple[Teacher, ...] = ()  # shared by all members
    mean_logits: tuple[SplitLogits, ...] = ()  # each teacher's dynamics, or without teachers those of the first fit


def sample_images(images: ChestSet, max_count: int) -> ChestSet:
    """Return the `max_count` images with the lowest fingerprints, which are hashes and so give a uniform sample."""
    return images.select_rows(images.rows["fingerprint"].rank(method="first").to_numpy() <= max_count)
