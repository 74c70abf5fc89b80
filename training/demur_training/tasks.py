"""The table of training tasks, by the task name in a model card."""

from demur.schemas.model_card import Card
from demur_training.chest.task import ChestTrainingTask
from demur_training.echo.task import EchoTrainingTask
from demur_training.workflow import AnyTrainingTask

_TASKS: dict[str, AnyTrainingTask] = {"chest_xray": ChestTrainingTask(), "echo_study": EchoTrainingTask()}


def get_training_task(card: Card) -> AnyTrainingTask:
    return _TASKS[card.task]
