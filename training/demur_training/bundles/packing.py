"""Packs a bundle into one zip, which the service and every command load like its directory."""

import zipfile
from pathlib import Path

from demur.atomic import replace_atomically
from demur.bundles.loading import CARD_FILE, BundleLocation, load_bundle, open_bundle_root
from demur.errors import DemurError
from demur.schemas.model_card import Card
from demur_training.bundles.writer import REPORT_FILES


def pack_bundle(location: BundleLocation, output_path: Path, overwrite: bool) -> Card:
    """Verify the bundle at `location`, and write its card, the files that the card lists and its reports.

    Returns the card. Other files in its directory are left out. Equal bundles give equal zips.
    """
    if output_path.suffix.lower() != ".zip" or output_path.is_dir():
        raise DemurError(f"--out must name a file that ends in .zip, not {output_path}.")
    if output_path.exists() and not overwrite:
        raise DemurError(f"{output_path} exists already. Choose a new name, or add --overwrite.")
    bundle = load_bundle(location)
    with open_bundle_root(bundle.directory) as root:
        unlisted = {name: (root / name).read_bytes() for name in (CARD_FILE, *REPORT_FILES) if (root / name).is_file()}
    try:
        with replace_atomically(output_path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            for name, data in sorted((unlisted | bundle.files).items()):
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16  # the default mode would extract as readable by the owner alone
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    except OSError as error:
        raise DemurError(f"{output_path} cannot be written: {error.strerror}.") from error
    return bundle.card
