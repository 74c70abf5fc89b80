"""One summary Secondary Capture for each frontal radiograph."""

from collections.abc import Iterator

from highdicom import sc, sr
from pydicom import Dataset

from demur.exporters import codes
from demur.exporters.dicom_attributes import build_series_arguments, set_origin_attributes
from demur.exporters.identifiers import derive_result_uid, derive_uid, get_image_reference
from demur.exporters.summary_image import render_summary
from demur.schemas.results import Result

_SERIES_NUMBER = 901


def build_summary_captures(results: list[Result]) -> Iterator[Dataset]:
    """Yield a capture for each image of one study's `results` that has verdicts of its own and a display image."""
    images = [
        (result, file_index)
        for result in results
        for file_index, source in enumerate(result.sources)
        if result.get_image_verdicts(file_index) and source.display_image is not None
    ]
    for instance_number, (result, file_index) in enumerate(images, start=1):
        yield _build_capture(result, file_index, instance_number)


def _build_capture(result: Result, file_index: int, instance_number: int) -> Dataset:
    source = result.sources[file_index]
    class_uid, source_uid = get_image_reference(source)
    capture = sc.SCImage(
        render_summary(result, file_index),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        # With the digest, because anonymisers give one instance UID to many images.
        sop_instance_uid=derive_uid(derive_result_uid(result), "summary", source_uid, (source.digest or b"").hex()),
        instance_number=instance_number,
        **build_series_arguments(source, _SERIES_NUMBER, "Demur summary (research use only)"),
    )
    capture.PatientOrientation = []  # highdicom requires a value, but the source image may be mirrored
    reference = Dataset()
    reference.ReferencedSOPClassUID = class_uid
    reference.ReferencedSOPInstanceUID = source_uid
    reference.PurposeOfReferenceCodeSequence = [sr.CodedConcept.from_code(codes.SOURCE_IMAGE)]
    capture.SourceImageSequence = [reference]
    capture.BodyPartExamined = "CHEST"
    capture.ImageComments = result.impression
    set_origin_attributes(capture, source, [result.model])
    return capture
