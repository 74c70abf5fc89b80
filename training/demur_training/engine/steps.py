"""The step runner. A recipe is a list of steps, and `run_steps` executes, seeds and resumes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from demur_training.engine.dynamics import SplitDynamics
from demur_training.engine.epoch_log import METRICS_FILE
from demur_training.engine.objective import IndexedDataset, Objective
from demur_training.engine.schedule import Hardware, Schedule
from demur_training.engine.torch_files import save_torch_file
from demur_training.engine.trainer import fit_objective

# A seed is the sum of a run's, a member's and a step's part, so no two fits share one.
_SEEDS_PER_RUN = 10_000
_SEEDS_PER_MEMBER = 100


@dataclass(frozen=True)
class StepContext:
    """A step's directory and seed, with the two operations whose results survive a restart."""

    work_directory: Path
    name: str  # the path of the step's directory, relative to `work_directory`
    seed: int
    hardware: Hardware

    @property
    def directory(self) -> Path:
        return self.work_directory / self.name

    def enter_member(self, index: int) -> StepContext:
        """Seed PyTorch for ensemble member `index`, and return that member's context."""
        context = replace(self, name=f"{self.name}/member{index + 1}", seed=self.seed + _SEEDS_PER_MEMBER * index)
        torch.manual_seed(context.seed)
        return context

    def fit(
        self, objective: Objective, train: IndexedDataset, validation: IndexedDataset, schedule: Schedule
    ) -> SplitDynamics:
        """Train `objective.network` in place. An interrupted fit continues, and a finished one is only loaded."""
        return fit_objective(
            objective,
            train,
            validation,
            schedule,
            directory=self.directory,
            title=self.name,
            seed=self.seed,
            hardware=self.hardware,
        )

    def cache(self, file_name: str, compute: Callable[[], dict[str, Any]]) -> Path:
        """Return the path of a `torch.save` file with the result of `compute`, which runs only if it is missing."""
        path = self.directory / file_name
        if not path.exists():
            save_torch_file(compute(), path)
        return path


class Step[State](Protocol):
    """One stage of a recipe."""

    @property
    def name(self) -> str: ...

    def run(self, state: State, context: StepContext) -> State:
        """Return the state for the next step. Networks may be modified in place.

        A resumed run calls this again, so expensive work must go through `context.fit` or `context.cache`.
        """


def run_steps[State](
    steps: Sequence[Step[State]], state: State, work_directory: Path, seed: int, hardware: Hardware
) -> State:
    """Run `steps` in order from `state`, and return the final state.

    Each step gets a subdirectory of `work_directory` and a seed that depends only on `seed` and its position.
    """
    for index, step in enumerate(steps):
        context = StepContext(work_directory, _format_step_name(index, step), _SEEDS_PER_RUN * seed + index, hardware)
        torch.manual_seed(context.seed)
        state = step.run(state, context)
    return state


def find_metrics_files(steps: Sequence[Step[Any]], work_directory: Path) -> dict[str, Path]:
    """Return the per-epoch CSV file of each fit in `steps`, by the name of its context."""
    paths: list[Path] = []
    for index, step in enumerate(steps):
        paths += sorted((work_directory / _format_step_name(index, step)).rglob(METRICS_FILE))
    return {path.parent.relative_to(work_directory).as_posix(): path for path in paths}


def _format_step_name(index: int, step: Step[Any]) -> str:
    return f"{index + 1:02d}-{step.name}"
