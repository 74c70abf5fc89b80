"""The steps of which chest recipes consist. A step's fields are its settings, and are stored on the model card."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from demur.errors import DemurError
from demur.labels.vocabulary import UNCERTAIN
from demur_training.chest.evidence_head import predict_logits, refit_evidence_head
from demur_training.chest.feature_distillation import (
    FeatureDistillationObjective,
    TeacherOutputCache,
    compute_teacher_outputs,
)
from demur_training.chest.goals import LAMBDA_UNC
from demur_training.chest.images import RadiographDataset
from demur_training.chest.model.network import AduraNet, Teacher, initialise_to_prevalence
from demur_training.chest.model.pruning import prune_bottlenecks
from demur_training.chest.objectives import AduraObjective, LossSettings, TeacherObjective
from demur_training.chest.state import ChestTrainingState, InitialChestModel, sample_images
from demur_training.chest.targets import SplitLogits, compute_prior_shifts
from demur_training.engine.objective import Objective
from demur_training.engine.schedule import Schedule
from demur_training.engine.steps import StepContext
from demur_training.engine.trainer import is_first_process, uses_cuda


@dataclass(frozen=True, kw_only=True)
class ChestStep(ABC):
    name: str

    def validate(self, initial_model: InitialChestModel | None) -> None:  # noqa: B027  (most steps accept any model)
        """Raise `DemurError` if the step cannot run from `initial_model`. It is called before any image is read."""

    @abstractmethod
    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState: ...


@dataclass(frozen=True, kw_only=True)
class TrainingStep(ChestStep):
    """A step that runs the training loop. `--size`, `--epochs`, `--batch-size` and `--learning-rate` apply to it."""

    size: int
    schedule: Schedule

    def fit_objective(self, objective: Objective, state: ChestTrainingState, context: StepContext) -> SplitLogits:
        """Fit `objective` on the run's images at `size`, and return their logits averaged over the epochs."""
        train = RadiographDataset(state.data.train, self.size)
        validation = RadiographDataset(state.data.validation, self.size)
        dynamics = context.fit(objective, train, validation, self.schedule)
        return SplitLogits(
            dynamics.train.mean_logits.double().numpy(), dynamics.validation.mean_logits.double().numpy()
        )


@dataclass(frozen=True, kw_only=True)
class CorrectPriorShift(ChestStep):
    """Offsets the training logits by each resolution group's log odds, so that resolution does not predict disease."""

    name: str = "correct-prior-shift"

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        shifts = compute_prior_shifts(state.targets.labels, state.targets.is_low_resolution)
        return replace(state, targets=replace(state.targets, prior_shifts=shifts))


@dataclass(frozen=True, kw_only=True)
class TrainTeacher(TrainingStep):
    """Trains a plain classifier from timm's pretrained `backbone`. Later steps distil from it."""

    name: str = "teacher"
    backbone: str
    timm_options: dict[str, float] = field(default_factory=dict)

    def create_teacher(self, label_count: int) -> Teacher:
        return Teacher(self.backbone, label_count, self.size, **self.timm_options)

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        teacher = self.create_teacher(len(state.data.labels))
        model: Any = teacher.model
        initialise_to_prevalence(model.get_classifier(), torch.tensor(state.targets.labels))
        logits = self.fit_objective(TeacherObjective(teacher, state.targets), state, context)
        return replace(state, teachers=(*state.teachers, teacher), mean_logits=(*state.mean_logits, logits))


@dataclass(frozen=True, kw_only=True)
class Pretrain(TrainTeacher):
    """`TrainTeacher` for a run that has no initial model. With one, the step does nothing."""

    name: str = "pretrain"

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        return state if state.initial_model else super().run(state, context)


@dataclass(frozen=True, kw_only=True)
class BuildNetworks(ChestStep):
    """Creates the ensemble's members from the initial model or, without one, from `backbones`.

    A new member copies the weights of a teacher that has the same backbone.
    """

    name: str = "build-networks"
    backbones: tuple[str, ...] = ("densenet121",)
    pretrained: bool = True
    evidence_head: bool = True
    keep_block: bool = True  # of the initial model

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        if state.initial_model:
            labels = state.initial_model.labels
            networks = [self._adapt_network(source, labels, state) for source in state.initial_model.ensemble.networks]
            return replace(state, networks=tuple(networks))
        networks = [self._create_network(backbone, self.pretrained, state) for backbone in self.backbones]
        for network in networks:
            for teacher in state.teachers:
                if teacher.backbone == network.backbone:
                    network.load_teacher_weights(teacher)
        return replace(state, networks=tuple(networks))

    def _create_network(self, backbone: str, pretrained: bool, state: ChestTrainingState) -> AduraNet:
        evidence_count = len(state.data.findings) if self.evidence_head else 0
        network = AduraNet(
            len(state.data.labels), backbone=backbone, evidence_count=evidence_count, block=False, pretrained=pretrained
        )
        initialise_to_prevalence(network.classifier, torch.tensor(state.targets.labels))
        return network

    @torch.no_grad()
    def _adapt_network(self, source: AduraNet, source_labels: list[str], state: ChestTrainingState) -> AduraNet:
        """Return a network with the layers of `source`, and its heads' rows for the labels that both have."""
        source = deepcopy(source)  # the initial model stays unchanged, because it may be a teacher
        network = self._create_network(source.backbone, False, state)
        network.stem = source.stem
        network.body = source.body
        network.block = source.block if self.keep_block else None
        heads = ((network.classifier, source.classifier, 1), (network.evidence, source.evidence, 2))
        for head, source_head, rows_per_label in heads:
            if head is None or source_head is None:
                continue
            for parameter, source_parameter in zip(head.parameters(), source_head.parameters(), strict=True):
                # An evidence head covers only the first labels.
                source_rows = dict(zip(source_labels, source_parameter.split(rows_per_label), strict=False))
                for label, rows in zip(state.data.labels, parameter.split(rows_per_label), strict=False):
                    if label in source_rows:
                        rows.copy_(source_rows[label])
        return network


@dataclass(frozen=True, kw_only=True)
class DeriveUncertainLabels(ChestStep):
    """Marks ambiguous images as uncertain for the evidence head, from readers' votes and the dynamics so far."""

    name: str = "derive-uncertain-labels"

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        logits = None
        if state.mean_logits:
            logits = SplitLogits(
                np.mean([fit_logits.train for fit_logits in state.mean_logits], axis=0),
                np.mean([fit_logits.validation for fit_logits in state.mean_logits], axis=0),
            )
        return replace(state, targets=replace(state.targets, evidence_labels=state.data.build_evidence_labels(logits)))


@dataclass(frozen=True, kw_only=True)
class AddBlock(ChestStep):
    """Adds the adaptive deformable block to each member that has none."""

    name: str = "add-block"
    residual: bool = True
    channels: int | None = None  # None covers all of the stem's channels

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        for network in state.networks:
            if network.block is None:
                network.add_block(residual=self.residual, channels=self.channels)
        return state


@dataclass(frozen=True, kw_only=True)
class Fit(TrainingStep):
    """Trains each member with Eq. 9, and with distillation if earlier steps trained teachers."""

    name: str = "fit"
    loss: LossSettings

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        for index, network in enumerate(state.networks):
            # Behind a residual block the stem is pretrained, and its gradient would double the block's cost.
            network.stem.requires_grad_(network.block is None or not network.block.residual)
            objective = AduraObjective(network, state.targets, self.loss, state.teachers)
            logits = self.fit_objective(objective, state, context.enter_member(index))
            state = replace(state, mean_logits=state.mean_logits or (logits,))
        return state


@dataclass(frozen=True, kw_only=True)
class FoldBlock(ChestStep):
    """Converts a block with the published parameters to the equivalent folded form that bundles store."""

    name: str = "fold-block"

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        for network in state.networks:
            if network.block is not None:
                network.block.fold()
        return state


@dataclass(frozen=True, kw_only=True)
class RefitEvidenceHead(ChestStep):
    """Refits the evidence head for the findings whose uncertain labels are derived.

    Those labels came from an earlier, weaker network, but the gate must abstain on what the final one finds ambiguous.
    """

    name: str = "refit-evidence-head"
    lambda_unc: float = LAMBDA_UNC
    max_images: int = 3_000  # per split

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        is_derived = torch.tensor(~(state.data.build_evidence_labels(None) == UNCERTAIN).any(0))
        if not (is_first_process() and is_derived.any()):
            return state
        data = state.data.sample(self.max_images)
        for network in state.networks:
            if network.evidence is None:
                continue
            network.to("cuda" if uses_cuda(context.hardware) else "cpu")
            train_logits = predict_logits(network, RadiographDataset(data.train, data.input_size))
            validation_logits = predict_logits(network, RadiographDataset(data.validation, data.input_size))
            logits = SplitLogits(train_logits.double().numpy(), validation_logits.double().numpy())
            labels = torch.tensor(data.build_evidence_labels(logits))
            refit_evidence_head(network.evidence, network.classifier, train_logits, labels, is_derived, self.lambda_unc)
        return state


@dataclass(frozen=True, kw_only=True)
class CacheTeacherOutputs(ChestStep):
    """Stores each member's current outputs as the targets of later `DistilFeatures` steps."""

    name: str = "cache-teacher-outputs"
    max_high_resolution_images: int = 5_000
    max_low_resolution_images: int = 1_700

    def validate(self, initial_model: InitialChestModel | None) -> None:
        if initial_model is None:
            raise DemurError("This recipe requires a trained model: pass one with --init.")

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        assert state.initial_model is not None
        data = state.data
        high_resolution = sample_images(
            data.train.select_rows(~data.is_low_resolution), self.max_high_resolution_images
        )
        low_resolution = sample_images(data.train.select_rows(data.is_low_resolution), self.max_low_resolution_images)
        compute = partial(
            compute_teacher_outputs,
            teacher_size=state.initial_model.input_size,
            student_size=data.input_size,
            high_resolution_files=list(high_resolution.rows["file"]),
            low_resolution_files=list(low_resolution.rows["file"]),
            seed=context.seed,
        )
        caches = []
        for index, network in enumerate(state.networks):
            path = context.enter_member(index).cache("outputs.pt", partial(compute, network))
            caches.append(TeacherOutputCache(path))
        return replace(state, teacher_outputs=tuple(caches))


@dataclass(frozen=True, kw_only=True)
class Prune(ChestStep):
    """Removes each member's block and prunes its bottlenecks, on images from `CacheTeacherOutputs`."""

    name: str = "prune"
    widths: tuple[int, int, int, int]  # of the bottlenecks in each dense block
    max_images: int = 256

    def validate(self, initial_model: InitialChestModel | None) -> None:
        networks = initial_model.ensemble.networks if initial_model else []
        if any(network.block and not network.block.residual for network in networks):
            raise DemurError("The --init model cannot be pruned: its block is not a residual, so it cannot be removed.")

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        for index, (network, cache) in enumerate(zip(state.networks, state.teacher_outputs, strict=True)):
            network.block = None
            path = context.enter_member(index).cache("weights.pt", partial(self._compute_weights, network, cache))
            network.replace_bottlenecks(self.widths)
            network.load_state_dict(torch.load(path))
        return state

    def _compute_weights(self, network: AduraNet, cache: TeacherOutputCache) -> dict[str, Any]:
        prune_bottlenecks(network, self.widths, cache.sample_batch(self.max_images))
        return network.state_dict()


@dataclass(frozen=True, kw_only=True)
class DistilFeatures(TrainingStep):
    """Trains each member, except its stem, on the outputs from `CacheTeacherOutputs`. It uses no training label."""

    name: str = "distil-features"
    max_validation_images: int = 256

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        validation = sample_images(state.data.validation, self.max_validation_images)
        validation_labels = validation.get_label_array(state.data.findings)
        for index, (network, cache) in enumerate(zip(state.networks, state.teacher_outputs, strict=True)):
            member_context = context.enter_member(index)
            network.stem.requires_grad_(False)
            objective = FeatureDistillationObjective(network, cache, validation_labels, member_context.seed)
            member_context.fit(objective, cache, RadiographDataset(validation, self.size), self.schedule)
        return state
