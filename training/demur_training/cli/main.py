"""The `demur-train` command."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from demur.bundles.loading import CARD_FILE, load_bundle
from demur.cli.main import silence_library_logs
from demur.errors import DemurError
from demur.schemas.options import DEFAULT_TAU, OPTION_HELP
from demur_training.chest.goals import DEFAULT_FALSE_NEGATIVE_RATE, DEFAULT_SENSITIVITY
from demur_training.cli.anatomy import anatomy
from demur_training.cli.chest import chest
from demur_training.cli.echo import compare, echo, simulate_echo
from demur_training.cli.importers import app as importers
from demur_training.cli.options import (
    BlankOption,
    BundleArgument,
    ImagesOption,
    LabelsArgument,
    OutputOption,
    OverwriteOption,
    SplitOption,
    SubgroupsOption,
    ViewsOption,
    handle_command_errors,
    print_report_summary,
)
from demur_training.cli.packing import pack

app = typer.Typer(
    help="Trains, exports, calibrates and evaluates the models that Demur serves.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(silence_library_logs)
for subcommand in (chest, anatomy, echo, compare, simulate_echo, pack):
    app.command()(subcommand)
app.add_typer(importers, name="import")

AlsoOption = Annotated[
    list[str] | None,
    Option(metavar="DATA", help="Another site's label table or records, where chest thresholds must hold. Repeatable."),
]


class DeformOperator(StrEnum):
    """The ONNX operator for deformable convolutions."""

    NATIVE = "native"
    CUSTOM = "custom"


@app.command()
@handle_command_errors()
def export(
    source: Annotated[str, Argument(help="A checkpoint or a bundle, or `chest` or `echo`.")],
    out: OutputOption,
    deform: Annotated[
        DeformOperator, Option(help="ONNX's DeformConv, or a custom op for runtimes without it.")
    ] = DeformOperator.NATIVE,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a bundle. It fails unless the ONNX file agrees with PyTorch."""
    from demur_training.bundles.checkpoints import load_checkpoint
    from demur_training.bundles.writer import check_destination, write_bundle
    from demur_training.engine.onnx_export import to_onnx
    from demur_training.tasks import get_training_task

    check_destination(out, overwrite)
    checkpoint = load_checkpoint(source)
    card = checkpoint.card
    network = checkpoint.restore_network(get_training_task(checkpoint.card).build_network(checkpoint.card))
    model = to_onnx(network, card.network.preparation.input_shape, custom_op=deform is DeformOperator.CUSTOM)
    write_bundle(out, card, checkpoint.get_bundle_files(model), {}, overwrite)
    typer.echo(f"Written to {out}{os.sep}")


@app.command()
@handle_command_errors()
def calibrate(
    bundle: BundleArgument,
    data: LabelsArgument,
    out: OutputOption,
    images: ImagesOption = None,
    also: AlsoOption = None,
    missed: Annotated[
        float | None,
        Option(
            help="The fraction of a chest finding's true cases that may be called negative.",
            show_default=f"{DEFAULT_FALSE_NEGATIVE_RATE}",
        ),
    ] = None,
    coverage: Annotated[float | None, Option(help="The fraction of chest verdicts to answer.")] = None,
    error: Annotated[float | None, Option(help="The largest fraction of answers that may be wrong.")] = None,
    sensitivity: Annotated[
        float | None,
        Option(
            help="The fraction of abnormal radiographs that triage may not call normal. Implies --normal.",
            show_default=f"{DEFAULT_SENSITIVITY} with --normal",
        ),
    ] = None,
    normal: Annotated[
        bool | None,
        Option(
            help="Whether triage may answer normal. Its threshold holds only at this site.", show_default="no-normal"
        ),
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Fit chest probabilities without starting from the bundle's own.")
    ] = False,
    finding: Annotated[list[str] | None, Option(help="Another output to make a finding of. Repeatable.")] = None,
    precision_data: Annotated[
        Path | None, Option(help="A table of more files, to check faster precisions on.", exists=True)
    ] = None,
    cases: Annotated[
        Path | None, Option(help="A directory for the lists of cases. They name studies, so no bundle holds them.")
    ] = None,
    blank: BlankOption = None,
    split: SplitOption = None,
    views: ViewsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Fit a bundle to a site's labelled data, without training."""
    from demur.labels.vocabulary import normalise_name
    from demur_training import workflow
    from demur_training.bundles.writer import check_destination, write_bundle
    from demur_training.evaluation.output import check_report_directory, write_report_files
    from demur_training.tasks import get_training_task

    check_destination(out, overwrite)
    if cases and cases.resolve().is_relative_to(out.resolve()):
        raise DemurError("Choose a directory for --cases outside --out: a bundle must name no study.")
    if cases:
        check_report_directory(cases, [data, *(also or ()), precision_data], lists_only=True)
    source = load_bundle(bundle)
    request = workflow.WorkflowOptions(
        split,
        blank,
        tuple(map(normalise_name, finding or ())),
        coverage,
        error,
        missed,
        sensitivity,
        normal,
        also=tuple(also or ()),
        from_scratch=from_scratch,
        images=images,
        views=views,
    )
    card, files, report = workflow.calibrate_bundle(
        get_training_task(source.card), source, data, request, precision_data
    )
    write_bundle(out, card, files, report.render_files(), overwrite)
    if cases:
        write_report_files(cases, report.render_case_files())
    print_report_summary(report, out)
    if report.lists and not cases:
        typer.echo("To list every case, and all that was not counted, add --cases DIR.")


@app.command()
@handle_command_errors()
def evaluate(
    bundle: BundleArgument,
    data: LabelsArgument,
    images: ImagesOption = None,
    also: AlsoOption = None,
    output_directory: Annotated[
        Path, Option("--out", help="The directory for the report and its lists of cases.")
    ] = Path("report"),
    against: Annotated[
        str | None, Option(metavar="BUNDLE", help="Another bundle, to compare on the same cases.")
    ] = None,
    cross_validate: Annotated[
        bool, Option("--cross-validate", help="Fit the calibration anew in folds by patient.")
    ] = False,
    tau: Annotated[float, Option(help=OPTION_HELP["tau"], min=0, max=1)] = DEFAULT_TAU,
    boxes: Annotated[Path | None, Option(help="A table of boxes, to score the heat maps.", exists=True)] = None,
    subgroups: SubgroupsOption = None,
    blank: BlankOption = None,
    split: SplitOption = None,
    views: ViewsOption = None,
) -> None:
    """Measure a bundle on labelled data that it was not fitted on."""
    from demur_training import workflow
    from demur_training.evaluation.output import check_report_directory, write_report_files
    from demur_training.tasks import get_training_task

    if (output_directory / CARD_FILE).exists():
        raise DemurError(f"{output_directory} holds a bundle. Choose another directory: a bundle must name no study.")
    check_report_directory(output_directory, [data, *(also or ()), boxes])
    bundles = [load_bundle(location) for location in (bundle, against) if location]
    if len({candidate.card.task for candidate in bundles}) > 1:
        raise DemurError(f"{bundle} and {against} read different kinds of study, and cannot be compared.")
    subgroup = tuple(subgroups or ())
    request = workflow.WorkflowOptions(
        split, blank, tau=tau, boxes=boxes, subgroup=subgroup, also=tuple(also or ()), images=images, views=views
    )
    report, *others = (
        workflow.evaluate_bundle(
            get_training_task(candidate.card),
            candidate,
            data,
            request,
            cross_validate=cross_validate,
            compared=bool(against),
        )
        for candidate in bundles
    )
    for other in others:
        report = report.add_comparison(f"{bundles[1].card.name} {bundles[1].version}", other)
    write_report_files(output_directory, report.render_files() | report.render_case_files())
    print_report_summary(report, output_directory)
