"""Matching of an outcome, a deletion or a spreadsheet row to the studies that it names.

The records store and training both use `StudyIndex`, so that a row gives the same match in each.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class PatientAttributes(NamedTuple):
    """The attributes that tell patients apart. Values are only compared, so hashes serve too. None is unknown."""

    identifier: str | None = None
    issuer: str | None = None
    birth_date: str | None = None
    sex: str | None = None
    age: str | None = None
    # These two may be corrected within one study, so they are set only where the patient id is a placeholder.
    name: str | None = None
    study_date: str | None = None

    @property
    def key(self) -> str | None:
        """What a patient's studies have in common: the identifier, with the name if the former is a placeholder."""
        return self.identifier and (f"{self.identifier} {self.name}" if self.name else self.identifier)


@dataclass(frozen=True)
class StudyDescriptor:
    """The identifiers of a study, or those by which a row refers to one.

    A row has no `patient` unless a reader has assigned it to a specific study.
    """

    accession: str | None
    study_uid: str | None
    patient: PatientAttributes | None = None


class MatchConflict(StrEnum):
    """Why a reference that fits known studies must not be applied to any of them."""

    AMBIGUOUS = "ambiguous"
    CONTRADICTORY = "contradictory"

    @property
    def explanation(self) -> str:
        """A clause for an error message, whose subject is the reference."""
        if self is MatchConflict.AMBIGUOUS:
            return "fits the studies of several patients or orders"
        return "has a study UID and an accession number that belong to different studies"


@dataclass(frozen=True)
class StudyMatch[T]:
    """The result of `StudyIndex.match`. Both sequences are empty if no known study fits."""

    items: Sequence[T] = ()  # all of one patient; empty if there is a conflict
    conflict: MatchConflict | None = None
    candidates: Sequence[T] = ()  # the items that the conflict is about


def normalise_accession(accession: str) -> str:
    """Return `accession` in upper case, and a number without its leading zeros and thousands separators.

    The records store hashes this form, so a change to it needs a migration.
    """
    normalized = unicodedata.normalize("NFKC", accession).strip().upper()
    if grouped := re.fullmatch(r"\d{1,3}([ ,.'])\d{3}(\1\d{3})*", normalized):
        normalized = normalized.replace(grouped[1], "")
    if normalized.isdecimal():
        return normalized.lstrip("0") or "0"
    return normalized


def is_one_order(studies: Iterable[StudyDescriptor]) -> bool:
    """Return whether `studies` can be shown to be one patient's, under one accession number.

    No accession number or patient attribute may differ. Studies with different UIDs also need a patient identifier
    each, and an accession number with a non-zero digit: de-identification leaves constants such as ANON or 0.
    """
    distinct = set(studies)
    accessions = {study.accession for study in distinct if study.accession}
    patients = [study.patient or PatientAttributes() for study in distinct]
    if len(accessions) > 1 or any(len(set(values) - {None}) > 1 for values in zip(*patients, strict=True)):
        return False
    if len({study.study_uid for study in distinct}) <= 1:
        return True
    has_real_accession = not all(map(is_placeholder, accessions))
    return has_real_accession and all(patient.identifier for patient in patients)


def is_placeholder(identifier: str | None) -> bool:
    """Return whether a patient id or accession number is missing, or has no non-zero digit, like ANON or 0."""
    return not re.search(r"[1-9]", identifier or "")


class StudyIndex[T]:
    """Items, such as records or results, indexed by the identifiers of their studies."""

    def __init__(self, items: Iterable[tuple[StudyDescriptor, T]]) -> None:
        self._items = defaultdict[StudyDescriptor, list[T]](list)
        for study, item in items:
            self._items[study].append(item)
        self._by_uid = defaultdict[str, list[StudyDescriptor]](list)
        self._by_accession = defaultdict[str, list[StudyDescriptor]](list)
        for study in self._items:
            if study.study_uid:
                self._by_uid[study.study_uid].append(study)
            if study.accession:
                self._by_accession[normalise_accession(study.accession)].append(study)
        self._matches: dict[StudyDescriptor, StudyMatch[T]] = {}

    def match(self, reference: StudyDescriptor) -> StudyMatch[T]:
        """Return the items of the study that `reference` names.

        A study UID reaches that study alone, and the accession number must agree. An accession number alone must fit
        exactly one patient; an exact match takes precedence over one that ignores case or leading zeros.
        """
        if reference not in self._matches:
            self._matches[reference] = self._compute_match(reference)
        return self._matches[reference]

    def _compute_match(self, reference: StudyDescriptor) -> StudyMatch[T]:
        if reference.study_uid:
            studies = self._by_uid.get(reference.study_uid, [])
        else:
            studies = self._find_by_accession(reference.accession)
        if not studies:
            return StudyMatch()
        if reference.patient:
            return self._match_assigned(reference, studies)
        if reference.study_uid and reference.accession:
            agreeing = self._select_agreeing(studies, reference.accession)
            if not agreeing:
                candidates = self._get_items(dict.fromkeys([*studies, *self._find_by_accession(reference.accession)]))
                return StudyMatch(conflict=MatchConflict.CONTRADICTORY, candidates=candidates)
            studies = agreeing
        if not is_one_order(studies):
            return StudyMatch(conflict=MatchConflict.AMBIGUOUS, candidates=self._get_items(studies))
        return StudyMatch(self._get_items(self._add_parts_without_accession(studies)))

    def _match_assigned(self, reference: StudyDescriptor, studies: list[StudyDescriptor]) -> StudyMatch[T]:
        """Match a reference that is the descriptor of one study, with the other parts of that study if they agree."""
        if reference in self._items and is_one_order(studies):
            return StudyMatch(self._get_items(study for study in studies if study.study_uid == reference.study_uid))
        return StudyMatch(self._items.get(reference, ()))

    def _find_by_accession(self, accession: str | None) -> list[StudyDescriptor]:
        if not accession:
            return []
        return _prefer_exact(self._by_accession.get(normalise_accession(accession), []), accession)

    def _select_agreeing(self, studies: list[StudyDescriptor], accession: str) -> list[StudyDescriptor]:
        """Return those of `studies`, which share a UID, that `accession` does not contradict."""
        study_uid = studies[0].study_uid
        similar = self._by_accession.get(normalise_accession(accession), [])
        named = _prefer_exact(similar, accession)
        if any(study.accession for study in studies):
            return [study for study in named if study.study_uid == study_uid]
        # These studies have no accession number, so only another patient's study can contradict it.
        return studies if not named or is_one_order([*studies, *named]) else []

    def _add_parts_without_accession(self, studies: list[StudyDescriptor]) -> list[StudyDescriptor]:
        """Return `studies` and their images that lack the accession number, where the study UID is unambiguous."""
        extended = dict.fromkeys(studies)
        for study in studies:
            parts = self._by_uid.get(study.study_uid or "", [])
            if len(parts) > 1 and is_one_order([*studies, *parts]):
                extended |= dict.fromkeys(parts)
        return list(extended) if is_one_order(extended) else studies

    def _get_items(self, studies: Iterable[StudyDescriptor]) -> list[T]:
        return [item for study in studies for item in self._items[study]]


def _prefer_exact(studies: list[StudyDescriptor], accession: str) -> list[StudyDescriptor]:
    return [study for study in studies if study.accession == accession] or studies
