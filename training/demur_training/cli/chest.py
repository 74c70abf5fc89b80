"""`demur-train chest`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from demur.errors import DemurError
from demur.inference.engine import Device
from demur_training.chest.choices import Backbone, ChestRecipeName, Reduction
from demur_training.cli.options import (
    BatchSizeOption,
    BlankOption,
    CreditsOption,
    DataArgument,
    DeviceCountOption,
    DeviceOption,
    EpochsOption,
    InitOption,
    LearningRate,
    LicenceOption,
    NodeCountOption,
    OutputOption,
    OverwriteOption,
    SeedOption,
    SizeOption,
    TrainedOnOption,
    WorkDirectoryOption,
    handle_command_errors,
    print_report_summary,
    resolve_work_directory,
)
from demur_training.datasets.labels import UncertainPolicy
from demur_training.engine.config import TrainingConfig
from demur_training.engine.schedule import Hardware


@handle_command_errors()
def chest(
    data: DataArgument,
    out: OutputOption,
    recipe: Annotated[ChestRecipeName, Option()] = ChestRecipeName.FINETUNE,
    finding: Annotated[
        list[str] | None, Option(help="A column to give verdicts for, or 'all'. Repeatable.", show_default="the five")
    ] = None,
    backbone: Annotated[list[Backbone] | None, Option(help="Repeat it for an ensemble.")] = None,
    calibrate_on: Annotated[Path | None, Option(help="Other labelled images to calibrate on.", exists=True)] = None,
    negatives: Annotated[
        Path | None,
        Option(
            help="A directory of images other than frontal chests, with lateral chests in `lateral/`. The bundle then "
            "screens images itself; without it, the shipped network does.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    children: Annotated[
        Path | None,
        Option(help="A directory of children's chests, to add to the table's.", exists=True, file_okay=False),
    ] = None,
    blank: BlankOption = None,
    uncertain: Annotated[UncertainPolicy, Option(help="How to treat labels of -1.")] = UncertainPolicy.KEEP,
    block: Annotated[bool, Option(help="The adaptive deformable block.")] = True,
    evidence: Annotated[bool, Option(help="The evidence head, and so the gate.")] = True,
    lambda_unc: Annotated[float | None, Option(help="The weight of uncertain labels in Eq. 5.", min=0)] = None,
    orthogonality: Annotated[Reduction | None, Option(help="The form of Eq. 7.")] = None,
    epochs: EpochsOption = None,
    batch_size: BatchSizeOption = None,
    learning_rate: LearningRate = None,
    size: SizeOption = None,
    init: InitOption = None,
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
    """Train, calibrate, export and evaluate AdURA-Net."""
    from demur.labels.vocabulary import normalise_name
    from demur_training.chest.recipes import RecipeOverrides, get_chest_recipe
    from demur_training.chest.screening import ScreeningSources
    from demur_training.chest.train import train_chest
    from demur_training.engine.trainer import uses_cuda

    if init and backbone:
        raise DemurError("--init and --backbone are mutually exclusive: --init determines the backbone.")
    if children and not negatives:
        raise DemurError("--children requires --negatives: both are used to fit the bundle's screening heads.")
    sources = ScreeningSources.from_directories(negatives, children) if negatives else None
    overrides = RecipeOverrides(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        size=size,
        backbones=tuple(map(str, backbone or ())),
        block=block,
        evidence_head=evidence,
        lambda_unc=lambda_unc,
        orthogonality=orthogonality,
        blank=blank,
        uncertain=uncertain,
    )
    findings = tuple(dict.fromkeys(map(normalise_name, finding or ())))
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
        licence,
    )
    chest_recipe = get_chest_recipe(recipe, uses_cuda(hardware)).apply_overrides(overrides)
    print_report_summary(train_chest(run, chest_recipe, findings, calibrate_on, sources), out)
