"""Everything that differs between model types. No code outside this package branches on the type."""

from collections.abc import Callable
from typing import Any

from demur.bundles.loading import Bundle
from demur.inference.engine import Device
from demur.schemas.model_card import Card, Precision
from demur.tasks.base import Task
from demur.tasks.chest.task import ChestTask
from demur.tasks.echo.task import EchoTask

_TASKS: dict[str, Callable[..., Task[Any, Any]]] = {"chest_xray": ChestTask, "echo_study": EchoTask}


def open_task(bundle: Bundle[Card], device: Device, allowed: list[Precision] | None = None) -> Task[Any, Any]:
    """Load `bundle` on `device`. `allowed` lists precisions besides f32; by default, those with a parity record."""
    return _TASKS[bundle.card.task](bundle, device, allowed)
