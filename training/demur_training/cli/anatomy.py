"""`demur-train anatomy`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from demur.inference.engine import Device
from demur_training.cli.options import (
    CreditsOption,
    DeviceOption,
    EpochsOption,
    LicenceOption,
    OutputOption,
    OverwriteOption,
    SeedOption,
    TrainedOnOption,
    WorkDirectoryOption,
    handle_command_errors,
    resolve_work_directory,
)
from demur_training.engine.config import TrainingConfig
from demur_training.engine.schedule import Hardware


@handle_command_errors()
def anatomy(
    data: Annotated[Path, Argument(help="A table of images with masks, or its directory.", exists=True)],
    out: OutputOption,
    bundle: Annotated[str, Option(help="The chest bundle that --out is a copy of.")] = "chest",
    unlabelled: Annotated[
        Path | None, Option(help="A table of radiographs without masks, for self-training.", exists=True)
    ] = None,
    epochs: EpochsOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = Device.AUTO,
    work: WorkDirectoryOption = None,
    trained_on: TrainedOnOption = None,
    credits: CreditsOption = None,
    licence: LicenceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Train the network that segments the lungs and the heart, and write a chest bundle that holds it."""
    from demur_training.anatomy.recipe import build_recipe
    from demur_training.anatomy.train import train_anatomy

    run = TrainingConfig(
        data,
        out,
        resolve_work_directory(out, work),
        seed=seed,
        hardware=Hardware(device),
        overwrite=overwrite,
        trained_on=trained_on,
        credits=tuple(credits or ()),
        licence=licence,
    )
    entry = train_anatomy(run, build_recipe(epochs), bundle, unlabelled)
    metrics = ", ".join(f"{name} {value}" for name, value in entry.figures.items())
    typer.echo(f"Held out: {metrics}\nWritten to {out}{os.sep}")
