"""Loads bundles. A bundle is a directory or a zip with `card.json` and the files whose checksums the card lists."""

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from demur.bundles.migration import migrate_card
from demur.errors import BundleError
from demur.schemas.model_card import CARD_ADAPTER, FORMAT_VERSION, Card, get_auxiliary_file

CARD_FILE = "card.json"
MODEL_FILE = "model.onnx"
_MAX_UNPACKED_BYTES = 8 * 10**9  # several networks at the 2 GB limit of ONNX

BundleLocation = str | os.PathLike[str]  # a directory, a zip, or the name of a shipped bundle


@dataclass(frozen=True)
class Bundle[Kind: Card]:
    directory: Path  # or the path of a zip
    card: Kind
    version: str  # a digest of the card, which covers the weights, preprocessing and calibration
    files: dict[str, bytes]

    @property
    def model(self) -> bytes:
        return self.files[MODEL_FILE]

    @property
    def auxiliary_files(self) -> dict[str, bytes]:
        """The ONNX file of each auxiliary network, by file name."""
        return {name: self.files[name] for name in map(get_auxiliary_file, self.card.auxiliary)}

    @property
    def networks(self) -> dict[str, bytes]:
        """All ONNX files, by file name."""
        return {MODEL_FILE: self.model, **self.auxiliary_files}


def read_card(content: Any, source: str) -> Card:
    """Validate a card of any released format, migrating it if needed. `source` names its file in error messages."""
    with _translate_validation_errors(f"{source} is damaged: {CARD_FILE}"):
        try:
            if (format_version := content["format_version"]) > FORMAT_VERSION:
                raise BundleError(
                    f"{source} has format {format_version}; this Demur reads up to {FORMAT_VERSION}. Upgrade Demur."
                )
            return CARD_ADAPTER.validate_python(migrate_card(content))
        except (KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{source} is damaged: {CARD_FILE} is not a model card.") from error


@contextmanager
def _translate_validation_errors(prefix: str) -> Iterator[None]:
    """Re-raise the first error of a card's ValidationError as a BundleError that starts with `prefix`."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        rule = first_error["msg"].removeprefix("Value error, ")
        raise BundleError(f"{', '.join(filter(None, (prefix, field_path)))}: {rule}.") from error


def load_bundle(location: BundleLocation) -> Bundle[Card]:
    """Load the bundle at `location` and verify its checksums. Raises BundleError if it is missing or corrupt."""
    directory = resolve_bundle_path(location)
    try:
        with open_bundle_root(directory) as root:
            text = (root / CARD_FILE).read_bytes()
            card = read_card(json.loads(text), f"The bundle {directory}")
            names = {MODEL_FILE, *map(get_auxiliary_file, card.auxiliary), *card.provenance.files}
            files = {name: (root / name).read_bytes() for name in names}
    except OSError as error:
        raise BundleError(f"The bundle {directory} cannot be read: {error.strerror}: {error.filename}.") from error
    except ValueError as error:
        raise BundleError(f"The bundle {directory} is damaged: {CARD_FILE} is not a model card.") from error
    for name, data in files.items():
        if hashlib.sha256(data).hexdigest() != card.provenance.files.get(name):
            raise BundleError(f"The bundle {directory} is damaged: {name} does not match its checksum.")
    return Bundle(directory, card, compute_short_digest(text), files)


@contextmanager
def open_bundle_root(path: Path) -> Iterator[Traversable]:
    """Yield the directory `path`, or the one directory with a card in the zip at `path`. Nothing is extracted."""
    if not path.is_file():
        yield path
        return
    try:
        with zipfile.ZipFile(path) as archive:
            card_names = [name for name in archive.namelist() if PurePosixPath(name).name == CARD_FILE]
            if len(card_names) != 1:
                raise BundleError(f"{path} is not a bundle's zip: it holds {len(card_names)} files named {CARD_FILE}.")
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise BundleError(f"{path} unpacks to more than the limit of {_MAX_UNPACKED_BYTES / 1e9:g} GB.")
            yield zipfile.Path(archive, card_names[0].removesuffix(CARD_FILE))
    except FileNotFoundError as error:
        raise BundleError(f"The bundle {path} is damaged: {PurePosixPath(str(error)).name} is missing.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: a password or a method
        raise BundleError(f"The bundle {path} is not a complete, readable zip: {error}.") from error


def load_bundles(locations: BundleLocation | Sequence[BundleLocation] | None) -> list[Bundle[Card]]:
    """Load the bundles at `locations`, or the shipped bundles if there is none.

    Each location is a bundle or a directory of bundles. Raises BundleError if two bundles have the same task.
    """
    locations = locations or get_shipped_models_directory()
    location_list = [locations] if isinstance(locations, str | os.PathLike) else locations
    directories = {
        directory.resolve(): directory
        for location in location_list
        for directory in _find_bundle_directories(resolve_bundle_path(location))
    }
    bundles = [load_bundle(directory) for directory in directories.values()]
    for task in {bundle.card.task for bundle in bundles}:
        duplicates = [str(bundle.directory) for bundle in bundles if bundle.card.task == task]
        if len(duplicates) > 1:
            raise BundleError(f"There is more than one {task} bundle: {', '.join(duplicates)}. Keep one.")
    return bundles


def _find_bundle_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a bundle or a zip, otherwise its non-hidden subdirectories that are bundles."""
    if directory.is_file() or (directory / CARD_FILE).exists():
        return [directory]
    if subdirectories := {path.parent for name in (CARD_FILE, MODEL_FILE) for path in directory.glob(f"[!.]*/{name}")}:
        return sorted(subdirectories)
    raise BundleError(f"{directory} holds no model bundle: neither it nor a subdirectory has a {CARD_FILE}.")


def resolve_bundle_path(location: BundleLocation) -> Path:
    """Resolve `location` to a path. `chest` and `echo` name the shipped bundles, unless such a path exists."""
    path = Path(location)
    shipped = {directory.name: directory for directory in get_shipped_models_directory().iterdir()}
    return path if path.exists() else shipped.get(os.fspath(location), path)


def get_shipped_models_directory() -> Path:
    """Return the directory of shipped bundles: inside the package in a wheel, beside `app/` in a checkout."""
    package = Path(__file__).parents[1]
    return package / "models" if (package / "models").is_dir() else package.parents[1] / "models"


def compute_short_digest(data: bytes) -> str:
    """Return the first 8 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:8]
