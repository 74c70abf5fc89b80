"""Task-independent calibration and evaluation, without torch."""

from demur_training.workflow.calibration import open_temporary_task
from demur_training.workflow.commands import calibrate_bundle, evaluate_bundle, finish_training, write_imported_bundle
from demur_training.workflow.task import AnyTrainingTask, TrainingTask, WorkflowOptions

__all__ = [
    "AnyTrainingTask",
    "TrainingTask",
    "WorkflowOptions",
    "calibrate_bundle",
    "evaluate_bundle",
    "finish_training",
    "open_temporary_task",
    "write_imported_bundle",
]
