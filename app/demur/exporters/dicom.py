"""A prediction as DICOM objects: a Structured Report for each study, and any summary Secondary Captures."""

from collections.abc import Sequence
from pathlib import Path

from demur.errors import Code, DemurError, InputError
from demur.exporters.identifiers import derive_report_uid
from demur.schemas.options import PredictOptions, SummaryOptions
from demur.schemas.results import Prediction, Result

_REFERENCE_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


def adjust_options_for_dicom(options: PredictOptions) -> PredictOptions:
    """Return the options to predict with: with heat maps, those that keep the images for the summary captures."""
    options_type = SummaryOptions if options.heat_maps else PredictOptions
    return options_type.model_validate(dict(options) | {"previews": False})


def build_dicom_objects(prediction: Prediction, supersedes: Sequence[str] = ()) -> dict[str, bytes]:
    """Return the encoded objects by SOPInstanceUID. Each study's report precedes its summary captures."""
    # These import highdicom, which would slow every start.
    from demur.exporters.dicom_attributes import encode_dataset
    from demur.exporters.dicom_sr import encode_structured_report
    from demur.exporters.secondary_capture import build_summary_captures

    studies = _group_by_study(prediction)
    first_sources = [results[0].sources[0] for results in studies]
    # A PACS files by these two tags, so what it sends as one study may give several reports.
    pacs_studies = {(source.tags["PatientID"], source.tags["StudyInstanceUID"]) for source in first_sources}
    if supersedes and len(pacs_studies) > 1:
        raise InputError(Code.INVALID_PARAMETER, f"supersedes: It needs one study, and the input has {len(studies)}.")
    report_uids = list(map(derive_report_uid, studies))
    predecessors = [uid for uid in supersedes if uid not in report_uids]
    objects = {}
    for report_uid, results in zip(report_uids, studies, strict=True):
        objects[report_uid] = encode_structured_report(results, predecessors)
        objects |= {capture.SOPInstanceUID: encode_dataset(capture) for capture in build_summary_captures(results)}
    return objects


def write_dicom_objects(prediction: Prediction, directory: Path) -> list[Path]:
    """Write the objects to `directory`, and return their paths."""
    files = {directory / f"{uid}.dcm": data for uid, data in build_dicom_objects(prediction).items()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, data in files.items():
            path.write_bytes(data)
    except OSError as error:
        raise DemurError(f"{directory} cannot be written to: {error.strerror}.") from error
    return list(files)


def _group_by_study(prediction: Prediction) -> list[list[Result]]:
    """Return the results grouped by study. Raises `InputError` if an image lacks a UID that a reference needs."""
    studies: dict[int, list[Result]] = {}
    for result in prediction.results:
        for file, source in zip(result.files, result.sources, strict=True):
            if missing := next((keyword for keyword in _REFERENCE_KEYWORDS if not source.tags.get(keyword)), None):
                raise InputError(Code.NOT_ACCEPTABLE, f"{file} has no {missing}, so no DICOM report can refer to it.")
        studies.setdefault(result.sources[0].study_index, []).append(result)
    return list(studies.values())
