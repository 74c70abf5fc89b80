"""The `demur-train import` commands. Each imports its converter lazily, so `--help` does not load torch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from demur.bundles.loading import MODEL_FILE
from demur.errors import DemurError
from demur.schemas.model_card import Card, EchoCard
from demur_training.cli.options import OutputOption, OverwriteOption, handle_command_errors
from demur_training.cli.view_classifier import (
    NO_CLASSIFIER_HINT,
    ViewWeightsOption,
    import_views,
    load_view_classifier,
    print_checksum_note,
)
from demur_training.importers.options import ChannelOrder, InputKind, OnnxImportOptions, ResizeMode, ScoreKind

app = typer.Typer(help="Make a bundle of a published model, or of your own ONNX file.", no_args_is_help=True)
app.command("views")(import_views)

_FROM_GRAPH = "the graph's"
_INPUT_PANEL = "Network input"
_OUTPUT_PANEL = "Network output"
_CARD_PANEL = "Model card"
_SERVE_HINT = "Serve it with: demur serve --models chest --models {out}"
_CALIBRATE_HINT = "It gives no answer until it is calibrated: demur-train calibrate {out} DATA --out NEW"


@app.command()
def panecho(
    out: OutputOption,
    weights: Annotated[
        Path | None, Option(help="The authors' panecho.pt.", show_default="download it", exists=True, dir_okay=False)
    ] = None,
    view_weights: ViewWeightsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """PanEcho's grade of aortic stenosis, for non-commercial use.

    Without --weights, it and the view classifier are downloaded.
    """

    def convert() -> tuple[Card, bytes]:
        from demur_training.importers import panecho
        from demur_training.importers.weights import download_weights

        typer.echo(panecho.TERMS)
        path = weights or download_weights(panecho.URL, panecho.SHA256)
        card, model = panecho.convert_panecho(path)
        print_checksum_note(path, card.provenance.sources, panecho.SHA256)
        return card, model

    _run_import(convert, out, overwrite, _SERVE_HINT, view_weights, downloads_views=weights is None)


@app.command()
def echonet_as(
    out: OutputOption,
    weights: Annotated[
        Path,
        Option(help="The directory of PLAX.pt and PSAX.pt, from release v0.1.0 of github.com/echonet/AS.", exists=True),
    ],
    view_weights: ViewWeightsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """EchoNet-AS's six grades of aortic stenosis, from PLAX and PSAX clips."""

    def convert() -> tuple[Card, bytes]:
        from demur_training.importers import echonet_as

        return echonet_as.convert_echonet_as(weights)

    _run_import(convert, out, overwrite, _SERVE_HINT, view_weights)


@app.command()
def torchxrayvision(
    out: OutputOption,
    weights: Annotated[
        Path | None,
        Option(
            help="One of its weight files.",
            show_default="its package downloads it",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    weight_set: Annotated[
        str | None, Option(help="Such as resnet50-res512-all.", show_default="the file's, or densenet121-res224-all")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """A chest classifier of torchxrayvision. Needs that package."""

    def convert() -> tuple[Card, bytes]:
        from demur_training.importers import torchxrayvision

        return torchxrayvision.convert_torchxrayvision(weights, weight_set)

    _run_import(convert, out, overwrite, _CALIBRATE_HINT)


@app.command()
def onnx(
    weights: Annotated[Path, Option(help="The ONNX file.", exists=True, dir_okay=False)],
    out: OutputOption,
    labels: Annotated[
        str, Option(help="The output's names in order, with commas. A lone - drops one.", rich_help_panel=_OUTPUT_PANEL)
    ],
    grades: Annotated[
        str | None,
        Option(
            help="An echo model's labels from normal to worst.",
            show_default="as --labels",
            rich_help_panel=_OUTPUT_PANEL,
        ),
    ] = None,
    output: Annotated[
        str | None, Option(help="The output name, if there are several.", rich_help_panel=_OUTPUT_PANEL)
    ] = None,
    scores: Annotated[
        ScoreKind | None,
        Option(help="What the values are.", show_default="by the last node", rich_help_panel=_OUTPUT_PANEL),
    ] = None,
    input_kind: Annotated[
        InputKind, Option("--input", help="The kind of image.", rich_help_panel=_INPUT_PANEL)
    ] = InputKind.CHEST,
    size: Annotated[
        int | None, Option(help="The side in pixels.", min=1, show_default=_FROM_GRAPH, rich_help_panel=_INPUT_PANEL)
    ] = None,
    fit: Annotated[
        ResizeMode, Option(help="How an image becomes square.", rich_help_panel=_INPUT_PANEL)
    ] = ResizeMode.SQUEEZE,
    resize: Annotated[
        int | None, Option(help="Resize to this side, then cut --size from the centre.", rich_help_panel=_INPUT_PANEL)
    ] = None,
    scale: Annotated[
        float | None,
        Option(
            help="Values of 0 to 255 are divided by this.",
            show_default="255; 1 for UINT8",
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    mean: Annotated[
        str, Option(help="Subtracted after --scale: one number, or one per channel.", rich_help_panel=_INPUT_PANEL)
    ] = "0",
    deviation: Annotated[
        str, Option(help="The divisor after --mean, in the same format.", rich_help_panel=_INPUT_PANEL)
    ] = "1",
    channels: Annotated[
        ChannelOrder | None,
        Option(help="The channel order.", show_default="grey for 1, rgb for 3", rich_help_panel=_INPUT_PANEL),
    ] = None,
    layout: Annotated[
        str | None,
        Option(
            help="The axes, such as NHWC or NCTHW. NCWH is transposed.",
            show_default=_FROM_GRAPH,
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    frames: Annotated[
        int | None,
        Option(
            help="Frames per window, or stills per clip.",
            min=1,
            show_default=f"{_FROM_GRAPH}; 16",
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    step: Annotated[int, Option(help="2 takes every second frame of a clip.", min=1, rich_help_panel=_INPUT_PANEL)] = 1,
    name: Annotated[
        str | None, Option(help="The model's name in results.", show_default="the file's", rich_help_panel=_CARD_PANEL)
    ] = None,
    trained_on: Annotated[str, Option(help="The model's training data.", rich_help_panel=_CARD_PANEL)] = "Not stated",
    licence: Annotated[str | None, Option(help="The model's licence.", rich_help_panel=_CARD_PANEL)] = None,
    credits: Annotated[
        list[str] | None, Option("--credit", help="A source to credit. Repeatable.", rich_help_panel=_CARD_PANEL)
    ] = None,
    view_weights: ViewWeightsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Your own classifier of chest radiographs, echo clips or echo stills."""
    if view_weights and input_kind is InputKind.CHEST:
        raise typer.BadParameter("needs --input echo-clip or --input echo-still.", param_hint="--view-weights")

    def convert() -> tuple[Card, bytes]:
        if scale is not None and not 0 < scale < math.inf:
            raise DemurError(f"--scale must be finite and above 0, got {scale}.")
        description = OnnxImportOptions(
            input=input_kind,
            labels=_split_commas(labels),
            grades=_split_commas(grades) if grades else [],
            output=output,
            scores=scores,
            size=size,
            resize=resize,
            fit=fit,
            frames=frames,
            step=step,
            channels=channels,
            layout=layout,
            scale=scale,
            mean=_parse_numbers("--mean", mean, lower_bound=-math.inf),
            deviation=_parse_numbers("--deviation", deviation, lower_bound=0),
            name=name,
            trained_on=trained_on,
            licence=licence,
            credits=credits or [],
        )
        from demur_training.importers import onnx

        card, model = onnx.convert_onnx(weights, description)
        typer.echo(f"Check this against its training: {card.provenance.recipe['given']}.")
        return card, model

    _run_import(convert, out, overwrite, _CALIBRATE_HINT, view_weights)


def _run_import(
    convert: Callable[[], tuple[Card, bytes]],
    output_directory: Path,
    overwrite: bool,
    hint: str,
    view_weights: Path | None = None,
    *,
    downloads_views: bool = False,
) -> None:
    """Run `convert`, write its bundle to `output_directory`, and print `hint`, which names the next command.

    The bundle carries the view classifier of `view_weights` or else, with `downloads_views`, the published one.
    """
    with handle_command_errors():
        from demur_training.bundles.writer import check_destination
        from demur_training.workflow import write_imported_bundle

        check_destination(output_directory, overwrite)
        classifier = load_view_classifier(view_weights) if view_weights or downloads_views else None
        card, model = convert()
        networks = {MODEL_FILE: model}
        if classifier:
            card = classifier.add_to_card(card)
            networks |= classifier.files
        write_imported_bundle(output_directory, card, networks, overwrite)
    licence_note = f" Its licence is {card.provenance.licence}." if card.provenance.licence else ""
    typer.echo(
        f"Wrote {card.name} to {output_directory}, with the labels {', '.join(card.network.labels)}.{licence_note}"
    )
    if isinstance(card, EchoCard) and not classifier:
        typer.echo(NO_CLASSIFIER_HINT.format(out=output_directory))
    typer.echo(hint.format(out=output_directory))


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parse_numbers(option: str, text: str, lower_bound: float) -> list[float]:
    """Parse the comma-separated value of `option`. Every number must be finite and greater than `lower_bound`."""
    try:
        numbers = [float(item) for item in _split_commas(text)]
    except ValueError:
        numbers = [math.nan]
    if not all(lower_bound < number < math.inf for number in numbers):
        bound = " above 0" if lower_bound == 0 else ""
        raise DemurError(f"{option} takes numbers{bound}, separated by commas, not {text!r}.")
    return numbers
