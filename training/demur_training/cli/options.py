"""Options shared by the `demur-train` subcommands. Heavy imports are deferred, so the simulator needs no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from demur.cli.main import exit_on_error
from demur.errors import DemurError
from demur.inference.engine import Device
from demur.labels.vocabulary import BlankPolicy
from demur.schemas.options import OPTION_HELP, EchoViews

if TYPE_CHECKING:
    from demur_training.evaluation.report import EvaluationReport

_EXTRAS = dict.fromkeys(("pandas", "scipy", "matplotlib", "jinja2"), "`validate` or `train`") | {
    "psycopg": "`postgres`"
}


def _validate_learning_rate(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter(f"must be above 0 and at most 1, not {value:g}.")
    return value


DataArgument = Annotated[Path, Argument(help="A label table, or the directory that holds it.", exists=True)]
LabelsArgument = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A sheet of studies, with --images; a label table or its directory; or the records: a file or a URL.",
    ),
]
ImagesOption = Annotated[
    Path | None, Option(help="The directory or zip of the studies that the sheet names.", exists=True)
]
ViewsOption = Annotated[EchoViews | None, Option(help=f"With --images. {OPTION_HELP['views']}")]
BundleArgument = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's directory or zip, or `chest` or `echo`.")]
OutputOption = Annotated[Path, Option("--out", help="The directory of the new bundle.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace a bundle that is in that directory.")]
WorkDirectoryOption = Annotated[Path | None, Option(help="Where a killed run resumes from.", show_default="OUT.work")]
InitOption = Annotated[Path | None, Option(help="A bundle or checkpoint to start from, or `chest`.")]
EpochsOption = Annotated[int | None, Option(help="Epochs of each stage.", min=1, show_default="the recipe's")]
BatchSizeOption = Annotated[int | None, Option(help="For each device.", min=2, show_default="the recipe's")]
LearningRate = Annotated[
    float | None,
    Option(help="The peak learning rate of each stage.", callback=_validate_learning_rate, show_default="the recipe's"),
]
SizeOption = Annotated[int | None, Option(help="The input's side in pixels.", min=64, show_default="the recipe's")]
SeedOption = Annotated[int, Option(min=0)]
DeviceOption = Annotated[Device, Option(help="Where to train.")]
DeviceCountOption = Annotated[int, Option(help="GPUs, or CPU processes, on each machine.", min=1)]
NodeCountOption = Annotated[int, Option(help="Machines.", min=1)]
TrainedOnOption = Annotated[str | None, Option(help="The data's name on the card.", show_default="its directory's")]
LicenceOption = Annotated[str | None, Option(help="The model's licence on the card, such as CC-BY-4.0.")]
CreditsOption = Annotated[list[str] | None, Option("--credit", help="A source to credit on the card. Repeatable.")]
BlankOption = Annotated[BlankPolicy | None, Option(help="What an empty chest label means.")]
SubgroupsOption = Annotated[
    list[str] | None, Option("--subgroup", help="An echo table's column to report by. Repeatable.")
]
SplitOption = Annotated[
    str | None, Option(help="train, val, test or all.", show_default="the held-out split, else all")
]


@contextmanager
def handle_command_errors() -> Iterator[None]:
    """Report a `DemurError` or a missing optional dependency as a message and exit status 1."""
    with exit_on_error():
        try:
            yield
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get(str(error.name).partition(".")[0], "`train`")
            raise DemurError(f"This needs {error.name}, which Demur's {extra} extra installs.") from error


def resolve_work_directory(output_directory: Path, work_directory: Path | None) -> Path:
    """Return `work_directory`, or by default `output_directory` with the suffix .work."""
    return work_directory or output_directory.resolve().with_name(f"{output_directory.resolve().name}.work")


def print_report_summary(report: EvaluationReport | None, output_directory: Path) -> None:
    """Print the summary of `report`, which is None in all processes but the first."""
    if report:
        typer.echo(f"{report.format_summary()}\nWritten to {output_directory}{os.sep}")
