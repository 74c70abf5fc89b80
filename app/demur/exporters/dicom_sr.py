"""One study's results as a Comprehensive 3D SR, the class that IHE AI Results requires for TID 1500."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from highdicom import SOPClass, sr
from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, uid

from demur.exporters import codes
from demur.exporters.dicom_attributes import build_series_arguments, encode_dataset, set_origin_attributes
from demur.exporters.identifiers import derive_report_uid, derive_series_uid, get_image_reference
from demur.exporters.sr_content import encode_content_tree
from demur.imaging.dicom.header import OUTPUT_MARK
from demur.schemas.results import Result

_SERIES_NUMBER = 900
_SOP_CLASS_UID = uid.Comprehensive3DSRStorage


def encode_structured_report(results: list[Result], supersedes: Sequence[str]) -> bytes:
    """Return the DICOM file that reports one study's `results`. `supersedes` are the UIDs of its predecessors."""
    sources = [source for result in results for source in result.sources]
    study_uid = sources[0].tags["StudyInstanceUID"]
    predecessor_uids = list(dict.fromkeys(supersedes))
    report = SOPClass(
        sop_class_uid=_SOP_CLASS_UID,
        sop_instance_uid=derive_report_uid(results),
        instance_number=len(predecessor_uids) + 1,
        modality="SR",
        coding_schemes=[CodingSchemeIdentificationItem(codes.SCHEME, name=OUTPUT_MARK)],
        **build_series_arguments(sources[0], _SERIES_NUMBER, "Demur report (research use only)"),
    )
    set_origin_attributes(report, sources[0], [result.model for result in results])
    report.CompletionFlag = "COMPLETE" if all(result.complete for result in results) else "PARTIAL"
    report.VerificationFlag = "UNVERIFIED"
    report.PreliminaryFlag = "PRELIMINARY"
    report.PerformedProcedureCodeSequence = []
    report.ReferencedPerformedProcedureStepSequence = []
    evidence = [(source.tags["SeriesInstanceUID"], *get_image_reference(source)) for source in sources]
    report.CurrentRequestedProcedureEvidenceSequence = [_build_study_reference(study_uid, evidence)]
    if predecessor_uids:
        series_uid = derive_series_uid(sources[0], _SERIES_NUMBER)
        predecessors = [(series_uid, _SOP_CLASS_UID, predecessor_uid) for predecessor_uid in predecessor_uids]
        report.PredecessorDocumentsSequence = [_build_study_reference(study_uid, predecessors)]
    report.update(sr.ContainerContentItem(codes.MEASUREMENT_REPORT, is_content_continuous=False, template_id="1500"))
    # The Content Sequence has the highest tag of the data set, so it can be appended.
    return encode_dataset(report) + encode_content_tree(results)


def _build_study_reference(study_uid: str, instances: Iterable[tuple[str, str, str]]) -> Dataset:
    """Return a hierarchical reference to `instances`, each a series UID, a class UID and an instance UID."""
    references_by_series = defaultdict[str, list[Dataset]](list)
    for series_uid, class_uid, instance_uid in dict.fromkeys(instances):
        reference = Dataset()
        reference.ReferencedSOPClassUID = class_uid
        reference.ReferencedSOPInstanceUID = instance_uid
        references_by_series[series_uid].append(reference)
    study = Dataset()
    study.StudyInstanceUID = study_uid
    study.ReferencedSeriesSequence = []
    for series_uid, references in references_by_series.items():
        series = Dataset()
        series.SeriesInstanceUID = series_uid
        series.ReferencedSOPSequence = references
        study.ReferencedSeriesSequence.append(series)
    return study
