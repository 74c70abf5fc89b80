"""What is stored of a result, and how a label is compared with it. The JSON of the tuples is part of the schema."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from demur.imaging.dicom.header import ImageHeader
from demur.inputs.identity import collect_patient_attributes
from demur.labels.matching import PatientAttributes, StudyDescriptor
from demur.labels.vocabulary import UNCERTAIN, Label
from demur.records.hashing import Hasher
from demur.records.tiers import Tier
from demur.schemas.options import PredictOptions
from demur.schemas.results import ABSTAIN, TRIAGE, Decision, Priority, Reason, TriageDecision
from demur.tasks.aggregation import TracedResult
from demur.tasks.base import FileInference
from demur.tasks.serialization import dump_item

UNCERTAIN_TRUTH = "uncertain"  # the truth where the reader could not decide
NOT_EXCLUDED = "not_excluded"  # in the rates, the decision of a rule-in-only finding that was not flagged
Progress = Literal["awaiting", "partial", "finished"]
# In years. A child's band is one year wide, as a model's age range is given in years. The last is an upper limit.
_AGE_BAND_STARTS = (*range(19), *range(20, 91, 5), 121)
_OPEN_AGE_BAND_START = 90


class StoredVerdict(NamedTuple):
    finding: str
    decision: str
    probability: float | None
    reason: str | None
    rules_out: bool
    not_excluded: bool = False

    @property
    def counted_decision(self) -> str:
        """The decision that the rates count it under. A finding that is not excluded is in no abstention rate."""
        return NOT_EXCLUDED if self.not_excluded else self.decision


class StoredImage(NamedTuple):
    fingerprint: int  # of the file
    digest: str | None  # of the network's input pixels
    instance_uid: str | None
    age_band_start: int | None  # in years
    sex: str | None
    view: str | None
    scanner: str | None
    simulated: bool
    network_output: dict[str, Any]


@dataclass(frozen=True)
class NewRecord:
    """The part of a record that follows from its result alone."""

    identity: str  # equal for an identical resend
    version: str  # of the model
    shadow_of: str | None  # for a shadow model's result, the identity of the served record
    study: StudyDescriptor
    study_hash: int
    accession_hash: int | None
    complete: bool
    options: Mapping[str, Any]
    verdicts: Sequence[StoredVerdict]
    images: Sequence[StoredImage]
    priority: Priority


def build_record(
    traced: TracedResult, options: PredictOptions, hasher: Hasher, shadow_of: str | None = None
) -> NewRecord:
    """Return the record of `traced`, whose predictor must have been created with `fingerprints=True`."""
    result = traced.result
    inferences = traced.inferences
    images = sorted(map(_build_image, inferences), key=lambda image: (image.digest or "", image.fingerprint))
    verdicts = []
    for verdict in result.iter_reported_verdicts():
        probability = verdict.probability and round(verdict.probability, 6)
        verdicts.append(
            StoredVerdict(
                verdict.finding,
                verdict.decision,
                probability,
                verdict.reason,
                verdict.rules_out,
                verdict.is_not_excluded,
            )
        )
    patient = _build_patient([inference.header for inference in inferences], images, hasher)
    study = StudyDescriptor(_sanitize_text(result.accession), _sanitize_text(result.study_uid), patient)
    stored_options = options.model_dump(mode="json", include={"tau", "group", "views"})
    # The keys and their order are part of the hash, which must not change for a resend to an older store.
    attributes = {
        "version": result.model.version,
        "shadow_of": shadow_of,
        "accession": study.accession,
        "study_uid": study.study_uid,
        "patient": patient.identifier,
        "complete": result.complete,
        "options": stored_options,
    }
    # A PACS writes the same image with other bytes each time, so a file is identified by its pixels and tags.
    contents = [(image.digest or image.instance_uid or image.fingerprint, *image[2:-1]) for image in images]
    decisions = sorted((verdict.finding, verdict.decision, verdict.reason) for verdict in result.iter_verdicts())
    accession_hash = hasher.hash_accession(result.accession)
    study_hash = hasher.hash_study_uid(result.study_uid)
    return NewRecord(
        identity=hasher.hash_to_text("record", attributes, contents, decisions),
        version=result.model.version,
        shadow_of=shadow_of,
        study=study,
        study_hash=study_hash or accession_hash or hasher.hash_to_integer("image", contents[0][0]),
        accession_hash=accession_hash,
        complete=result.complete,
        options=stored_options,
        verdicts=verdicts,
        images=images,
        priority=result.priority,
    )


def get_fingerprints(traced: TracedResult) -> frozenset[int]:
    """Return the fingerprints of the files that `traced` was computed from."""
    return frozenset(inference.fingerprint for inference in traced.inferences if inference.fingerprint is not None)


def _build_image(inference: FileInference[Any]) -> StoredImage:
    header = inference.header
    assert inference.fingerprint is not None, "the predictor was created without fingerprints=True"
    age_band_start = None
    if header.age_years is not None:
        age_band_start = _AGE_BAND_STARTS[bisect_right(_AGE_BAND_STARTS, header.age_years) - 1]
    return StoredImage(
        fingerprint=inference.fingerprint,
        digest=inference.digest[:8].hex() if inference.digest else None,
        instance_uid=header.instance_uid,
        age_band_start=age_band_start,
        sex=header.sex,
        view=header.view,
        scanner=header.scanner,
        simulated=header.simulated,
        network_output=dump_item(inference.item),
    )


def _build_patient(headers: Sequence[ImageHeader], images: Sequence[StoredImage], hasher: Hasher) -> PatientAttributes:
    """Return the patient's attributes, with keyed hashes for those that must not be stored."""
    patient = collect_patient_attributes(headers)
    return describe_patient(images)._replace(
        identifier=patient.identifier and hasher.hash_to_text("patient", patient.identifier),
        issuer=patient.issuer and hasher.hash_to_text("issuer", patient.issuer),
        # Salted with the id, so that equal hashes do not reveal which patients share a birth date.
        birth_date=patient.birth_date and hasher.hash_to_text("birth_date", patient.identifier, patient.birth_date),
        name=patient.name and hasher.hash_to_text("name", patient.name),
        study_date=patient.study_date and hasher.hash_to_text("study_date", patient.study_date),
    )


def describe_patient(images: Sequence[StoredImage]) -> PatientAttributes:
    """Return the patient attributes that `images` hold: the sex and the age band."""
    return PatientAttributes(
        sex=next((image.sex for image in images if image.sex), None),
        age=next((str(image.age_band_start) for image in images if image.age_band_start is not None), None),
    )


def _sanitize_text(text: str | None) -> str | None:
    """Replace NUL, which PostgreSQL cannot store, and lone surrogates, which neither database can."""
    return text and text.replace("\0", "\ufffd").encode(errors="replace").decode()


def format_age_band(start: int | None) -> str | None:
    """Return the age band that begins at `start` years, as `7`, `45-49` or `90+`."""
    if start is None:
        return None
    if start >= _OPEN_AGE_BAND_START:
        return f"{_OPEN_AGE_BAND_START}+"
    end = _AGE_BAND_STARTS[_AGE_BAND_STARTS.index(start) + 1] - 1
    return f"{start}-{end}" if end > start else str(end)


def parse_verdicts(column: Iterable[Any]) -> list[StoredVerdict]:
    return [StoredVerdict(*entry) for entry in column]


def parse_images(column: Iterable[Any], instance_uids: Sequence[str | None] | None) -> list[StoredImage]:
    """Return the images of a record's `images` column, with the `instance_uids` from its identifiers."""
    pairs = zip(column, instance_uids or (), strict=True)
    return [StoredImage(*entry)._replace(instance_uid=instance_uid) for entry, instance_uid in pairs]


def contains_images(images: Sequence[StoredImage], subset: Sequence[StoredImage]) -> bool:
    """Return whether every image of `subset` is in `images`, as the same file or as the same pixels.

    An image that the network did not see has no digest, and is compared by its instance UID.
    """
    fingerprints = {image.fingerprint for image in images}
    digests = {image.digest for image in images}
    unused_uids = {image.instance_uid for image in images if not image.digest} - {None}
    return all(
        image.fingerprint in fingerprints
        or (image.digest in digests if image.digest else image.instance_uid in unused_uids)
        for image in subset
    )


def classify_tier(verdicts: Iterable[StoredVerdict], priority: Priority, is_sampled: bool) -> Tier:
    """Return the worklist tier of a result. `is_sampled` says whether its study is in the random sample.

    A finding that is not excluded, and a `not_validated` triage, are no abstentions here: every clear radiograph has
    them.
    """
    if priority != Priority.ROUTINE:
        return Tier(priority)
    if any(
        verdict.counted_decision == ABSTAIN and (verdict.finding, verdict.reason) != (TRIAGE, Reason.NOT_VALIDATED)
        for verdict in verdicts
    ):
        return Tier.ABSTAINED
    return Tier.SAMPLED if is_sampled else Tier.NEGATIVE


def list_unread_findings(verdicts: Iterable[StoredVerdict], labels: Mapping[str, Label]) -> list[str]:
    return [verdict.finding for verdict in verdicts if verdict.finding not in labels]


def classify_progress(verdicts: Iterable[StoredVerdict], labels: Mapping[str, Label]) -> Progress:
    if not labels:
        return "awaiting"
    return "partial" if list_unread_findings(verdicts, labels) else "finished"


def merge_labels(changes: Iterable[Mapping[str, Label | None]]) -> dict[str, Label]:
    """Return each finding's last label in `changes`, oldest first. A label of None withdraws the earlier one."""
    latest = {finding: label for labels in changes for finding, label in labels.items()}
    return {finding: label for finding, label in latest.items() if label is not None}


def derive_truth(finding: str, label: Label | None) -> str:
    """Return the decision that `label` makes correct, or an empty string if `label` is None."""
    if label is None or isinstance(label, str):
        return label or ""
    if label == UNCERTAIN:
        return UNCERTAIN_TRUTH
    if finding == TRIAGE:
        return TriageDecision.ABNORMAL if label else TriageDecision.NORMAL
    return Decision.POSITIVE if label else Decision.NEGATIVE


def is_wrong(decision: str, truth: str) -> bool:
    """Return whether `truth` contradicts `decision`. An abstention is never wrong."""
    return decision != ABSTAIN and truth not in ("", UNCERTAIN_TRUTH, decision)


def is_unflagged_case(verdict: StoredVerdict, truth: str) -> bool:
    """Return whether `verdict` is a true case of a rule-in-only finding that was not flagged."""
    return verdict.not_excluded and truth == Decision.POSITIVE
