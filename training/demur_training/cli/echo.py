"""`demur-train echo`, `compare` and `simulate-echo`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from demur.inference.engine import Device
from demur_training.cli.options import (
    BatchSizeOption,
    CreditsOption,
    DataArgument,
    DeviceCountOption,
    DeviceOption,
    EpochsOption,
    LearningRate,
    LicenceOption,
    NodeCountOption,
    OutputOption,
    OverwriteOption,
    SeedOption,
    SizeOption,
    SubgroupsOption,
    TrainedOnOption,
    WorkDirectoryOption,
    handle_command_errors,
    print_report_summary,
    resolve_work_directory,
)
from demur_training.cli.view_classifier import ViewWeightsOption, load_view_classifier
from demur_training.datasets.labels import GRADES
from demur_training.echo import recipes as echo_recipes
from demur_training.engine.config import TrainingConfig
from demur_training.engine.schedule import Hardware

EchoInit = Annotated[
    Path | None, Option(help="A bundle, a checkpoint, or torchvision-shaped weights to go on from, or `echo`.")
]
Pretrained = Annotated[bool, Option(help="Download the recipe's Kinetics or ImageNet weights, if it has any.")]
Classes = Annotated[
    list[str] | None,
    Option("--class", help="Repeat it for each label, from normal to worst.", show_default=", ".join(GRADES)),
]


@handle_command_errors()
def echo(
    data: DataArgument,
    out: OutputOption,
    recipe: Annotated[echo_recipes.EchoRecipeName, Option()] = echo_recipes.EchoRecipeName.PAPER,
    method: Annotated[echo_recipes.TrainingMethod, Option()] = echo_recipes.TrainingMethod.PSEUDO_D,
    classes: Classes = None,
    subgroups: SubgroupsOption = None,
    epochs: EpochsOption = None,
    batch_size: BatchSizeOption = None,
    learning_rate: LearningRate = None,
    size: SizeOption = None,
    init: EchoInit = None,
    pretrained: Pretrained = True,
    view_weights: ViewWeightsOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = Device.AUTO,
    devices: DeviceCountOption = 1,
    nodes: NodeCountOption = 1,
    work: WorkDirectoryOption = None,
    trained_on: TrainedOnOption = None,
    credits: CreditsOption = None,
    licence: LicenceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Train, calibrate, export and evaluate a Pseudo-D model, on clips or on stills."""
    from demur_training.echo.tables import EchoTableOptions
    from demur_training.echo.train import train_echo

    hardware = Hardware(device, devices, nodes)
    run = TrainingConfig(
        data,
        out,
        resolve_work_directory(out, work),
        init,
        seed,
        hardware,
        overwrite,
        trained_on,
        tuple(credits or ()),
        licence=licence,
    )
    configured_recipe = echo_recipes.ECHO_RECIPES[recipe].apply_overrides(
        epochs, batch_size, learning_rate, size, pretrained
    )
    columns = EchoTableOptions(tuple(classes or GRADES), tuple(subgroups or ()))
    view_classifier = load_view_classifier(view_weights) if view_weights else None
    print_report_summary(train_echo(run, configured_recipe, method, columns, view_classifier), out)


@handle_command_errors()
def compare(
    data: DataArgument,
    out: Annotated[Path, Option(help="The directory for table.csv and for checkpoints.")],
    recipe: Annotated[echo_recipes.EchoRecipeName, Option()] = echo_recipes.EchoRecipeName.PAPER,
    classes: Classes = None,
    seeds: Annotated[int, Option(help="How many times to train each method.", min=1)] = 3,
    on_validation: Annotated[
        bool, Option("--on-validation", help="Score the validation split, to choose settings without the test split.")
    ] = False,
    epochs: EpochsOption = None,
    batch_size: BatchSizeOption = None,
    learning_rate: LearningRate = None,
    size: SizeOption = None,
    init: EchoInit = None,
    pretrained: Pretrained = True,
    device: DeviceOption = Device.AUTO,
    devices: DeviceCountOption = 1,
    nodes: NodeCountOption = 1,
) -> None:
    """Train the six methods of Pseudo-D's Table 1, and print that table."""
    from demur_training.echo import comparison
    from demur_training.echo.tables import EchoTableOptions

    run = TrainingConfig(data, out, out, init, hardware=Hardware(device, devices, nodes))
    configured_recipe = echo_recipes.ECHO_RECIPES[recipe].apply_overrides(
        epochs, batch_size, learning_rate, size, pretrained
    )
    metrics = comparison.compare_methods(
        run, configured_recipe, EchoTableOptions(tuple(classes or GRADES)), seeds, on_validation=on_validation
    )
    if metrics is not None:
        Console(width=120).print(*comparison.build_summary_tables(metrics))
        typer.echo(f"Each seed's metrics are in {out / comparison.TABLE_FILE}")


@handle_command_errors()
def simulate_echo(
    out: Annotated[Path, Option(help="A new directory for the studies and their manifest.csv.")],
    studies: Annotated[int, Option(min=1)] = 10,
    seed: SeedOption = 0,
) -> None:
    """Write simulated echo studies as DICOM cines."""
    from demur_training.echo.simulator.studies import simulate_studies

    simulate_studies(out, studies, seed)
    typer.echo(f"Written to {out}{os.sep}")
