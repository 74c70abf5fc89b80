"""The steps that are particular to the `distil` recipe."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch

from demur_training.chest.distillation.batches import StudentBatchBuilder
from demur_training.chest.distillation.frozen_layers import FrozenLayers
from demur_training.chest.distillation.objective import DistillationObjective, DistillationWeights
from demur_training.chest.distillation.predictions import compute_teacher_predictions
from demur_training.chest.model.network import LogMeanExpTeacher, Teacher
from demur_training.chest.state import ChestTrainingState
from demur_training.chest.steps import ChestStep, TrainingStep, TrainTeacher
from demur_training.engine.steps import StepContext
from demur_training.engine.trainer import uses_cuda


@dataclass(frozen=True, kw_only=True)
class DropLowResolution(ChestStep):
    """Omits the low-resolution training images from later steps, unless they are the majority."""

    name: str = "drop-low-resolution"

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        if state.data.is_low_resolution.mean() > 0.5:
            return state
        data = replace(state.data, train=state.data.train.select_rows(~state.data.is_low_resolution))
        return replace(state, data=data, targets=data.build_targets())


@dataclass(frozen=True, kw_only=True)
class TrainLocalisingTeacher(TrainTeacher):
    """`TrainTeacher` with log-mean-exp pooling, which gives sharper maps and finds small lesions."""

    def create_teacher(self, label_count: int) -> Teacher:
        return LogMeanExpTeacher(self.backbone, label_count, self.size, **self.timm_options)


@dataclass(frozen=True, kw_only=True)
class Distil(TrainingStep):
    """Caches the predictions of the teachers and of the initial model, and trains each member on them."""

    name: str = "distil"
    weights: DistillationWeights
    frozen_dense_blocks: int = 0  # of an initial model. With any, its deformable block is frozen too

    def run(self, state: ChestTrainingState, context: StepContext) -> ChestTrainingState:
        data = state.data
        is_cuda = uses_cuda(context.hardware)
        compute = partial(compute_teacher_predictions, data, state.teachers, state.initial_model, is_cuda)
        predictions = torch.load(context.cache("predictions.pt", compute))
        sources = data.screening_sources
        laterals = sources.laterals if sources else []
        # Every second negative stays unseen by the network, so that screening can be measured on those.
        negatives = sources.non_chests[::2] if sources else []
        for index, network in enumerate(state.networks):
            member_context = context.enter_member(index)
            builder = StudentBatchBuilder(self.size, member_context.seed, laterals, negatives)
            with ExitStack() as stack:
                frozen_layers = None
                if state.initial_model and self.frozen_dense_blocks:
                    frozen_layers = FrozenLayers(network, self.frozen_dense_blocks, self.size)
                    stack.enter_context(closing(frozen_layers))
                objective = DistillationObjective(
                    network, state.targets, data.train.rows, predictions, builder, self.weights, frozen_layers
                )
                self.fit_objective(objective, state, member_context)
        return state
