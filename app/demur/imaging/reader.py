"""Decodes one file to a radiograph or a clip. This is the entry point for both serving and training."""

from demur.errors import Code, InputError
from demur.imaging.dicom import dataset as dicom
from demur.imaging.dicom.header import (
    ImageHeader,
    is_ultrasound,
    read_header,
    require_frontal_chest,
    require_human,
    require_known_age_unit,
)
from demur.imaging.formats import FileFormat, require_format
from demur.imaging.limits import check_size
from demur.imaging.radiograph.pixel_sources import PixelSource, RasterPixelSource, make_dicom_pixel_source
from demur.imaging.radiograph.preprocessing import Radiograph, preprocess_radiograph
from demur.imaging.raster import is_still_gif, read_raster_image
from demur.imaging.ultrasound import dicom as ultrasound
from demur.imaging.ultrasound.acquisition import detect_unsupported_acquisition
from demur.imaging.ultrasound.clip import Clip, ExcludedClip, preprocess_clip
from demur.imaging.ultrasound.video import read_video
from demur.schemas.preprocessing import ClipPreprocessing, Preprocessing, RadiographPreprocessing
from demur.schemas.results import ClipExclusionReason

DecodedImage = Radiograph | Clip | ExcludedClip


def read_image(data: bytes, *preprocessing_configs: Preprocessing, min_side_px: int = 0) -> DecodedImage:
    """Decode `data`, and preprocess it with each of `preprocessing_configs` that fits its kind of image.

    Raises `InputError` if the file is invalid, if no configuration fits, or if a radiograph's longer side is under the
    minimum size.
    """
    match require_format(data):
        case FileFormat.DICOM:
            return _read_dicom(data, preprocessing_configs, min_side_px)
        case FileFormat.ZIP:
            raise InputError(Code.UNSUPPORTED_FORMAT, "The file is a zip where one image is expected.")
        case FileFormat.VIDEO if not is_still_gif(data):
            clip_configs = _select_configs(preprocessing_configs, ClipPreprocessing, "video", "echo")
            return preprocess_clip(read_video(data), clip_configs, ImageHeader())
        case _:
            radiograph_configs = _select_configs(preprocessing_configs, RadiographPreprocessing, "radiograph", "chest")
            source = _require_min_size(RasterPixelSource(read_raster_image(data)), min_side_px)
            return preprocess_radiograph(source, radiograph_configs, ImageHeader())


def _read_dicom(data: bytes, preprocessing_configs: tuple[Preprocessing, ...], min_side_px: int) -> DecodedImage:
    """Check the tags of a DICOM file, then decode and preprocess it."""
    dataset = dicom.parse_dicom(data)
    header = read_header(dataset)
    frame_count = dicom.get_frame_count(dataset)
    rows, columns = (int(dicom.get_number(dataset, side)) for side in ("Rows", "Columns"))
    if min(rows, columns) <= 0:
        raise InputError(Code.UNREADABLE_FILE, f"Rows and Columns must be positive; found {rows} and {columns}.")
    check_size(rows, columns, frame_count)
    require_human(dataset)
    require_known_age_unit(dataset)
    if not is_ultrasound(dataset):
        require_frontal_chest(dataset)
        radiograph_configs = _select_configs(preprocessing_configs, RadiographPreprocessing, "radiograph", "chest")
        return preprocess_radiograph(
            _require_min_size(make_dicom_pixel_source(dataset), min_side_px), radiograph_configs, header
        )
    clip_configs = _select_configs(preprocessing_configs, ClipPreprocessing, "sonogram", "echo")
    if reason := ultrasound.detect_mode_from_tags(dataset):
        return ExcludedClip(reason, header)
    if frame_count == 1:
        return ExcludedClip(ClipExclusionReason.STILL, header)
    if reason := detect_unsupported_acquisition(dataset):
        return ExcludedClip(reason, header)
    return preprocess_clip(ultrasound.read_cine(dataset), clip_configs, header)


def _require_min_size(source: PixelSource, min_side_px: int) -> PixelSource:
    """Return `source`, or raise `InputError` if its longer side is too short."""
    rows, columns = source.shape
    if max(rows, columns) < min_side_px:
        raise InputError(
            Code.TOO_SMALL,
            f"The image is too small: {columns} x {rows} pixels, where the longer side needs {min_side_px}. "
            "Send the original, not its preview.",
        )
    return source


def _select_configs[Config: (RadiographPreprocessing, ClipPreprocessing)](
    preprocessing_configs: tuple[Preprocessing, ...], config_type: type[Config], image_kind: str, task: str
) -> list[Config]:
    """Return the configurations of `config_type`. Raises `InputError` if there is none."""
    if matching := [config for config in preprocessing_configs if isinstance(config, config_type)]:
        return matching
    raise InputError(Code.NO_MODEL, f"The file is a {image_kind}, and no {task} model is in use.")
