"""The `demur-train pack` command."""

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize
from typer import Option

from demur_training.cli.options import BundleArgument, handle_command_errors


@handle_command_errors()
def pack(
    bundle: BundleArgument,
    out: Annotated[Path, Option("--out", help="The zip to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Write a bundle as one zip, which --models and every BUNDLE argument take."""
    from demur_training.bundles.packing import pack_bundle

    card = pack_bundle(bundle, out, overwrite)
    licence = card.provenance.licence
    licence_note = f"Its licence is {licence}." if licence else "Its card states no licence."
    typer.echo(f"Wrote {card.name} to {out} ({filesize.decimal(out.stat().st_size)}). {licence_note}")
