"""The --view-weights option of the echo commands, and `demur-train import views`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from demur.bundles.loading import load_bundle
from demur.errors import DemurError
from demur.schemas.model_card import EchoCard
from demur_training.cli.options import BundleArgument, OutputOption, OverwriteOption, handle_command_errors

if TYPE_CHECKING:
    from demur_training.bundles.auxiliary import ViewClassifier

NO_CLASSIFIER_HINT = (
    "It has no view classifier, so it cannot sort an exam. To add one (56 MB; offline, give --view-weights): "
    "demur-train import views {out} --out NEW"
)

ViewWeightsOption = Annotated[
    Path | None,
    Option(
        help="The view classifier's ed_view_orient_fp16.pt. With it, an unsorted exam is graded from its PLAX clips.",
        exists=True,
        dir_okay=False,
    ),
]


def load_view_classifier(weights: Path | None) -> ViewClassifier:
    """Print the licence, and convert the file `weights` or, if it is None, the published file after its download."""
    from demur_training.importers import view_classifier
    from demur_training.importers.weights import download_weights

    typer.echo(view_classifier.TERMS)
    path = weights or download_weights(view_classifier.URL, view_classifier.SHA256, "--view-weights")
    classifier = view_classifier.convert_view_classifier(path)
    print_checksum_note(path, classifier.spec.provenance.sources, view_classifier.SHA256)
    return classifier


def print_checksum_note(path: Path, sources: dict[str, str], published_checksum: str) -> None:
    """Print whether the weight file at `path`, whose SHA-256 is among `sources`, is the published one."""
    if published_checksum in sources.values():
        typer.echo(f"{path.name} has the published SHA-256, {published_checksum}.")
    else:
        typer.echo(f"Note: {path} fits the network, but its SHA-256 is not that of the published file.")


@handle_command_errors()
def import_views(
    bundle: BundleArgument,
    output_directory: OutputOption,
    view_weights: ViewWeightsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Add the view classifier to an echo bundle. Without --view-weights, it is downloaded."""
    from demur_training.bundles.writer import check_destination, write_bundle

    check_destination(output_directory, overwrite)
    source = load_bundle(bundle)
    if not isinstance(source.card, EchoCard):
        raise DemurError(f"{bundle} is not an echo bundle, so it cannot carry the view classifier.")
    classifier = load_view_classifier(view_weights)
    write_bundle(output_directory, classifier.add_to_card(source.card), source.files | classifier.files, {}, overwrite)
    typer.echo(f"Wrote {source.card.name} with the view classifier to {output_directory}.")
    if source.card.calibration:
        typer.echo("Its calibration was fitted on clips that were selected without the classifier: calibrate it again.")
