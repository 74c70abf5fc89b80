"""The methods of Table 1 as lists of training rounds, which the step runner executes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from demur_training.datasets.labels import UNKNOWN
from demur_training.echo.clips import ClipDataset, ClipPairDataset
from demur_training.echo.initial_model import InitialEchoModel
from demur_training.echo.model.network import EchoNet
from demur_training.echo.objectives import AbstentionObjective, EchoTargets, EvidenceObjective, GradeObjective
from demur_training.echo.pseudo_labels import PseudoLabelMethod, compute_pseudo_labels
from demur_training.echo.recipes import EchoRecipe, TrainingMethod
from demur_training.echo.tables import EchoSet
from demur_training.engine.dynamics import SplitDynamics
from demur_training.engine.objective import IndexedDataset
from demur_training.engine.schedule import Hardware
from demur_training.engine.steps import Step, StepContext, run_steps


@dataclass(frozen=True)
class EchoTraining:
    """The data and settings of an echo run, for any method."""

    recipe: EchoRecipe
    train: EchoSet
    validation: EchoSet
    initial_model: InitialEchoModel | None
    work_directory: Path  # shared by the methods, so a first round that several of them need is trained once
    seed: int
    hardware: Hardware

    @property
    def has_other_views(self) -> bool:
        """Whether the training set has clips that are not parasternal, so that the network can learn the view."""
        return bool((self.train.rows["parasternal"] == 0).any())

    def replace_seed(self, seed: int) -> EchoTraining:
        """Return the same run with another seed and its own work directory."""
        return replace(self, seed=seed, work_directory=self.work_directory / f"seed{seed}")

    def run_method(self, method: TrainingMethod) -> RoundResult:
        """Run or resume the rounds of `method`, and return the result of the last one."""
        state = run_steps(METHOD_STEPS[method], EchoTrainingState(self), self.work_directory, self.seed, self.hardware)
        assert state.last_round is not None
        return state.last_round

    def build_targets(self) -> EchoTargets:
        """Return the table's labels, with one-hot grades."""
        grades = self.train.rows["grade"].to_numpy()
        counts = np.bincount(grades[self.train.graded])
        # All grades have the same total weight, as in the metrics. The study calibrator restores the prior.
        weights = np.where(self.train.graded, counts.mean() / counts[grades], 0)
        validation_grades = np.where(self.validation.graded, self.validation.rows["grade"].to_numpy(np.int64), UNKNOWN)
        return EchoTargets(
            grades=torch.tensor(np.eye(len(self.train.classes))[grades]),
            weights=torch.tensor(weights),
            parasternal=torch.tensor(self.train.rows["parasternal"].to_numpy()),
            validation_grades=torch.tensor(validation_grades),
        )

    def create_network(self, extra_outputs: int = 0, evidential_outputs: int = 0) -> EchoNet:
        """Return a network with the initial model's weights, and `extra_outputs` between the grades and the view."""
        output_count = len(self.train.classes) + extra_outputs + self.has_other_views
        network = EchoNet(self.recipe.backbone, output_count, evidential_outputs)
        if self.initial_model:
            self.initial_model.load_into(network, self.train.classes, self.has_other_views)
        return network


@dataclass(frozen=True)
class RoundResult:
    network: EchoNet
    dynamics: SplitDynamics
    pseudo_labels: Tensor | None = None  # (training samples, grades), if the round was trained on them


@dataclass(frozen=True)
class EchoTrainingState:
    """The input and the output of every round."""

    training: EchoTraining
    last_round: RoundResult | None = None


class HardLabelRound:
    """Cross-entropy on the table's grades."""

    name = "vanilla"

    def run(self, state: EchoTrainingState, context: StepContext) -> EchoTrainingState:
        network = state.training.create_network()
        objective = GradeObjective(network, state.training.build_targets())
        return replace(state, last_round=_fit_round(network, objective, state.training, context))


class AbstentionRound:
    """The table's grades, with a learned confidence."""

    name = "abstention"

    def run(self, state: EchoTrainingState, context: StepContext) -> EchoTrainingState:
        network = state.training.create_network(extra_outputs=1)
        objective = AbstentionObjective(network, state.training.build_targets())
        return replace(state, last_round=_fit_round(network, objective, state.training, context))


class TmcRound:
    """The evidential loss on pairs of clips."""

    name = "tmc"

    def run(self, state: EchoTrainingState, context: StepContext) -> EchoTrainingState:
        training = state.training
        network = training.create_network(evidential_outputs=len(training.train.classes))
        pairs = ClipPairDataset(training.train, training.recipe.preprocessing)
        objective = EvidenceObjective(network, training.build_targets(), torch.tensor(pairs.paired))
        return replace(state, last_round=_fit_round(network, objective, training, context, pairs))


@dataclass(frozen=True)
class PseudoLabelRound:
    """A new network, trained on pseudo-labels from the previous round's dynamics."""

    name: PseudoLabelMethod

    def run(self, state: EchoTrainingState, context: StepContext) -> EchoTrainingState:
        assert state.last_round is not None
        dynamics = state.last_round.dynamics
        targets = state.training.build_targets()
        labels = compute_pseudo_labels(dynamics.train, dynamics.validation, targets.validation_grades, method=self.name)
        network = state.training.create_network()
        objective = GradeObjective(network, replace(targets, grades=labels))
        result = _fit_round(network, objective, state.training, context)
        return replace(state, last_round=replace(result, pseudo_labels=labels))


def _fit_round(
    network: EchoNet,
    objective: GradeObjective,
    training: EchoTraining,
    context: StepContext,
    train_dataset: IndexedDataset | None = None,
) -> RoundResult:
    """Fit `objective` on `train_dataset`, which is by default the training clips."""
    shape = training.recipe.preprocessing
    train_dataset = train_dataset or ClipDataset(training.train, shape)
    dynamics = context.fit(objective, train_dataset, ClipDataset(training.validation, shape), training.recipe.schedule)
    return RoundResult(network.cpu(), dynamics)


METHOD_STEPS: dict[TrainingMethod, list[Step[EchoTrainingState]]] = {
    TrainingMethod.VANILLA: [HardLabelRound()],
    TrainingMethod.ABSTENTION: [AbstentionRound()],
    TrainingMethod.TMC: [TmcRound()],
    TrainingMethod.RT4U: [HardLabelRound(), PseudoLabelRound("rt4u")],
    TrainingMethod.PSEUDO_T: [HardLabelRound(), PseudoLabelRound("pseudo-t")],
    TrainingMethod.PSEUDO_D: [HardLabelRound(), PseudoLabelRound("pseudo-d")],
}
