"""Validates a bundle and writes it atomically."""

import hashlib
import json
import shutil
from contextlib import closing
from pathlib import Path

from demur.atomic import write_atomically
from demur.bundles.loading import CARD_FILE, MODEL_FILE, Bundle, read_card
from demur.errors import DemurError
from demur.inference.engine import Device
from demur.schemas.model_card import Card, get_auxiliary_file
from demur.tasks import open_task
from demur_training.bundles.fingerprints import FINGERPRINTS_FILE

REPORT_FILES = ("report.json", "report.html")


def check_destination(output_directory: Path, overwrite: bool) -> None:
    """Raise unless `output_directory` is new, empty or, with `overwrite`, a bundle. Call it before a long run."""
    if not output_directory.exists() or (output_directory.is_dir() and not any(output_directory.iterdir())):
        return
    bundle_names = {CARD_FILE, MODEL_FILE, FINGERPRINTS_FILE, *REPORT_FILES, *_list_auxiliary_files(output_directory)}
    if not (output_directory / CARD_FILE).is_file() or any(
        path.name not in bundle_names for path in output_directory.iterdir()
    ):
        raise DemurError(f"{output_directory} holds files that are not a bundle's. Choose a new directory.")
    if not overwrite:
        raise DemurError(f"{output_directory} holds a bundle already. Choose a new directory, or add --overwrite.")


def _list_auxiliary_files(directory: Path) -> list[str]:
    """Return the auxiliary networks' files that the card in `directory` names, or none if it cannot be read."""
    try:
        return list(map(get_auxiliary_file, json.loads((directory / CARD_FILE).read_bytes())["auxiliary"]))
    except OSError, ValueError, KeyError, TypeError:
        return []


def write_bundle(
    output_directory: Path, card: Card, files: dict[str, bytes], reports: dict[str, bytes], overwrite: bool
) -> None:
    """Write a bundle atomically. The card gets a checksum for each of `files`; `reports` are not needed to serve."""
    check_destination(output_directory, overwrite)
    card = _finalise_card(output_directory, card, files)
    output_directory = output_directory.resolve()
    staging_directory, backup_directory = (
        output_directory.with_name(f".{output_directory.name}.{state}") for state in ("partial", "previous")
    )
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    for name, data in {**files, **reports, CARD_FILE: card.model_dump_json(indent=1).encode() + b"\n"}.items():
        write_atomically(staging_directory / name, data)
    if output_directory.exists():
        shutil.rmtree(backup_directory, ignore_errors=True)
        output_directory.rename(backup_directory)
    staging_directory.rename(output_directory)
    shutil.rmtree(backup_directory, ignore_errors=True)


def _finalise_card(output_directory: Path, card: Card, files: dict[str, bytes]) -> Card:
    """Return `card` with its checksums and probe, after validating it against the network."""
    checksums = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    card = card.replace_fields(
        provenance=card.provenance.replace_fields(files=checksums), network=card.network.replace_fields(probe={})
    )
    card = read_card(json.loads(card.model_dump_json()), f"The bundle for {output_directory}")
    with closing(open_task(Bundle(output_directory, card, "", files), Device.CPU, [])) as served:
        return card.replace_fields(network=card.network.replace_fields(probe=served.probe()))
