"""The patient-level and study-level attributes of a file, and the rule for when two files conflict in them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date

from demur.imaging.dicom.header import ImageHeader
from demur.labels.matching import PatientAttributes, is_placeholder

_ATTRIBUTES = ("patient_id", "issuer", "birth_date", "sex", "study_uid", "accession", "age_years")
# These may be corrected within one study, so they count only where a patient id is missing or a placeholder.
_FALLBACK_ATTRIBUTES = ("patient_name", "study_day")


def get_study_key(header: ImageHeader) -> tuple[str, ...] | None:
    """Return what names the study of `header`: its UID, else its patient id and accession number, else None."""
    if header.study_uid:
        return (header.study_uid,)
    if header.patient_id and header.accession and not is_placeholder(header.accession):
        return (header.patient_id, header.accession)
    return None


def collect_patient_attributes(headers: Sequence[ImageHeader]) -> PatientAttributes:
    """Return the first known value of each attribute in the `headers` of one study, for matching it to outcomes."""
    placeholder_headers = [header for header in headers if is_placeholder(header.patient_id)]
    return PatientAttributes(
        identifier=_find_first_text(header.patient for header in headers),
        issuer=_find_first_text(header.issuer for header in headers),
        birth_date=_find_first_text(header.birth_date for header in headers),
        sex=_find_first_text(header.sex for header in headers),
        age=_find_first_text(int(header.age_years) for header in headers if header.age_years is not None),
        name=_find_first_text(header.patient_name for header in placeholder_headers),
        study_date=_find_first_text(header.study_date for header in placeholder_headers),
    )


def _find_first_text(values: Iterable[object]) -> str | None:
    return next((str(value) for value in values if value is not None), None)


@dataclass(frozen=True)
class StudyIdentity:
    """The patient-level and study-level attributes of a file. None means that the file lacks the attribute."""

    patient_id: str | None
    patient_name: str | None
    issuer: str | None
    birth_date: date | None
    sex: str | None
    study_uid: str | None
    accession: str | None
    age_years: int | None
    study_day: int | None  # the ordinal of the study date
    has_placeholder_id: bool

    @classmethod
    def from_header(cls, header: ImageHeader) -> StudyIdentity:
        return cls(
            patient_id=header.patient_id,
            patient_name=header.patient_name,
            issuer=header.issuer,
            birth_date=header.birth_date,
            sex=header.sex,
            study_uid=header.study_uid,
            accession=header.accession,
            age_years=None if header.age_years is None else int(header.age_years),
            study_day=date.fromisoformat(header.study_date).toordinal() if header.study_date else None,
            has_placeholder_id=is_placeholder(header.patient_id),
        )

    def conflicts_with(self, other: StudyIdentity) -> bool:
        """Return whether an attribute that both have differs."""
        names = _list_decisive_attributes(self.has_placeholder_id or other.has_placeholder_id)
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return any(first is not None and second not in _list_compatible_values(first) for first, second in pairs)


def find_compatible_identities(identities: Collection[StudyIdentity]) -> dict[StudyIdentity, frozenset[StudyIdentity]]:
    """Return for each identity those that do not conflict with it, itself included.

    An inverted index keeps this near linear for an export in which thousands of patients have one study UID.
    """
    index = defaultdict[tuple[str, object], list[StudyIdentity]](list)
    for identity in identities:
        for name in (*_ATTRIBUTES, *_FALLBACK_ATTRIBUTES):
            index[name, getattr(identity, name)].append(identity)
    compatible = {}
    for identity in identities:
        options: list[list[Collection[StudyIdentity]]] = [
            [index[name, other_value] for other_value in _list_compatible_values(value)]
            for name in _list_decisive_attributes(identity.has_placeholder_id)
            if (value := getattr(identity, name)) is not None
        ]
        candidates = min([*options, [identities]], key=lambda option: sum(map(len, option)))
        compatible[identity] = frozenset(
            other for group in candidates for other in group if not identity.conflicts_with(other)
        )
    return compatible


def _list_decisive_attributes(has_placeholder_id: bool) -> Iterable[str]:
    return (*_ATTRIBUTES, *_FALLBACK_ATTRIBUTES) if has_placeholder_id else _ATTRIBUTES


def _list_compatible_values(value: object) -> tuple[object, ...]:
    """Return the values that agree with `value`. An age or day may differ by 1: a study can span midnight."""
    return (None, value - 1, value, value + 1) if isinstance(value, int) else (None, value)
