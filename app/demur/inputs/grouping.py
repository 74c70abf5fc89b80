"""Decides which study each file belongs to. Predictions, batches and DICOM reports all use this module.

Files are first put into *buckets*: by study key, or without one by upload and directory. A bucket is then split
wherever two files differ in an identity attribute that both have.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from demur.errors import Code, SkippedFile
from demur.imaging.dicom.header import ImageContent, ImageHeader
from demur.imaging.dicom.peek import RejectedInstance, list_rejection_keys
from demur.inputs.files import ArchiveIndex, strip_view_directories
from demur.inputs.identity import StudyIdentity, find_compatible_identities, get_study_key
from demur.inputs.unread import ANYWHERE, FileFailure, UnreadFile, resolve_relevance

_REJECTED_DETAIL = "A rejection note (Key Object Selection) in the input withdraws this image."


@dataclass(frozen=True)
class GroupingRule:
    """How one task combines images into results. Only images with equal rules share a result."""

    content: ImageContent  # the kind of image that the task reads
    joins_images: bool  # True for one result for each study, False for one for each image
    groups_by_directory: bool = False  # whether the images of a directory that have no study key form a study
    has_view_directories: bool = False  # whether PLAX and PSAX directories count as their parent


@dataclass(frozen=True)
class ImageFile:
    """A file that was read."""

    name: str
    header: ImageHeader
    rule: GroupingRule
    digest: bytes | None  # of the network's input; None if the pixels were not used
    container: str | None
    archive_index: ArchiveIndex


@dataclass(frozen=True)
class ResultFiles:
    """The files of one result."""

    image_indices: list[int]  # into the input of `group_files`
    study_index: int  # equal for the results of one study
    unused: list[UnreadFile]  # the failed files that may belong to the study
    is_ambiguous: bool  # whether an image of another result may belong to the study


@dataclass(frozen=True)
class Grouping:
    results: list[ResultFiles]  # in the order of their first files
    skipped: list[SkippedFile]  # in input order


@dataclass(eq=False)
class _Study:
    index: int
    images: dict[int, ImageFile] = field(default_factory=dict)  # by input index, without duplicates
    failures: list[UnreadFile] = field(default_factory=list)
    containers: set[str | None] = field(default_factory=set)
    compatible_studies: set[_Study] = field(default_factory=set)  # the others that no attribute tells from this one


def group_files(
    files: Sequence[ImageFile | FileFailure],
    earlier_failures: Iterable[FileFailure] = (),
    rejected_instances: Iterable[RejectedInstance] = (),
) -> Grouping:
    """Group `files` into results. The grouping does not depend on the order of `files`.

    `earlier_failures` and `rejected_instances` come from other parts of the same input. They affect these results, and
    are not listed in `skipped`.
    """
    failures = {index: file for index, file in enumerate(files) if isinstance(file, FileFailure)}
    skipped = {index: failure.unread.skipped for index, failure in failures.items()}
    rejected = set(rejected_instances).union(*(failure.rejected_instances for failure in failures.values()))
    accepted: dict[int, ImageFile | FileFailure] = {}
    for index, file in enumerate(files):
        if rejected and not rejected.isdisjoint(list_rejection_keys(_get_header(file))):
            skipped[index] = SkippedFile(file=_get_name(file), code=Code.REJECTED_INSTANCE, detail=_REJECTED_DETAIL)
        else:
            accepted[index] = file

    duplicates: dict[int, SkippedFile] = {}
    studies = _assign_studies(accepted, duplicates)
    skipped |= duplicates
    failures_by_scope = defaultdict[str | None, list[UnreadFile]](list)
    for failure in (*earlier_failures, *failures.values()):
        if failure.scope:
            failures_by_scope[failure.scope].append(failure.unread)
    results = [result for study in studies for result in _list_results(study, failures_by_scope)]
    results.sort(key=lambda result: result.image_indices[0])
    return Grouping(results, [skipped[index] for index in sorted(skipped)])


def get_partition_key(header: ImageHeader | None, groups_by_directory: bool) -> tuple[str, ...] | None:
    """Return a key that is equal for files that `group_files` must get together, or None if `header` gives none.

    A batch uses it to process its input in parts. A file with no key must stay with its directory or zip.
    """
    if header and (study_key := get_study_key(header)):
        return ("study", *study_key)
    if header and header.instance_uid and not groups_by_directory:
        return ("instance", header.instance_uid)
    return None


def _get_header(file: ImageFile | FileFailure) -> ImageHeader | None:
    return file.header if isinstance(file, ImageFile) else file.unread.header


def _get_name(file: ImageFile | FileFailure) -> str:
    return file.name if isinstance(file, ImageFile) else file.unread.skipped.file


def _get_bucket(file: ImageFile | FileFailure, header: ImageHeader, rule: GroupingRule | None) -> Hashable | None:
    """Return a key that is equal for files that may share a study, or None if `file` shares none."""
    if study_key := get_study_key(header):
        return study_key
    if not (rule and rule.groups_by_directory):
        return None
    directory = PurePosixPath(_get_name(file)).parent
    if rule.has_view_directories:
        directory = strip_view_directories(directory)
    # A file that names no patient never joins one that does: a directory is too weak a link.
    return (file.archive_index, directory, bool(header.patient))


def _assign_studies(files: dict[int, ImageFile | FileFailure], duplicates: dict[int, SkippedFile]) -> list[_Study]:
    """Return the studies of `files`, which are keyed by input index. Adds repeated images to `duplicates`."""
    rules = {file.rule for file in files.values() if isinstance(file, ImageFile)}
    directory_rule = next((rule for rule in rules if rule.groups_by_directory), None)
    buckets = defaultdict[Hashable, dict[int, StudyIdentity]](dict)
    for index, file in files.items():
        if header := _get_header(file):
            rule = file.rule if isinstance(file, ImageFile) else directory_rule
            bucket = _get_bucket(file, header, rule)
            buckets[index if bucket is None else bucket][index] = StudyIdentity.from_header(header)

    studies: list[_Study] = []
    first_names: dict[Hashable, str] = {}
    for bucket, identities in buckets.items():
        study_by_identity = _split_bucket(identities)
        bucket_studies = list(dict.fromkeys(study_by_identity.values()))
        studies += bucket_studies
        for index, identity in identities.items():
            file = files[index]
            study = study_by_identity[identity]
            study.containers.add(file.container)
            if isinstance(file, FileFailure):
                # In a corrupt file, the conflicting attribute may be the corrupt part.
                is_corrupt = file.unread.may_affect_result and file.unread.skipped.code is Code.UNREADABLE_FILE
                for affected in bucket_studies if is_corrupt else (study, *study.compatible_studies):
                    if affected is study or file.unread.may_affect_result:
                        affected.failures.append(file.unread)
                continue
            is_joined = file.rule.joins_images and not isinstance(bucket, int)
            key = _get_duplicate_key(file, study if is_joined else None)
            if key in first_names:
                detail = f"The same image as {first_names[key]}."
                duplicates[index] = SkippedFile(file=file.name, code=Code.DUPLICATE, detail=detail)
                continue
            if key:
                first_names[key] = file.name
            study.images[index] = file
    return studies


def _get_duplicate_key(image: ImageFile, study: _Study | None) -> Hashable | None:
    """Return a key that is equal for copies of one image. `study` is None if the image gets a result of its own.

    An instance UID alone is not enough, because anonymisers give one UID to many images.
    """
    if study and image.digest:
        return (study, image.digest)
    return (study, image.header, image.digest) if image.header.instance_uid else None


def _split_bucket(identities: dict[int, StudyIdentity]) -> dict[StudyIdentity, _Study]:
    """Return the study of each identity in a bucket. `identities` is keyed by input index.

    Two identities share a study if they are compatible with exactly the same identities. So a file that fits two
    conflicting studies, because it lacks the attribute that separates them, joins neither.
    """
    compatible = find_compatible_identities(set(identities.values()))
    studies: dict[frozenset[StudyIdentity], _Study] = {}
    for index, identity in identities.items():
        studies.setdefault(compatible[identity], _Study(index))
    for compatible_identities, study in studies.items():
        study.compatible_studies = {studies[compatible[identity]] for identity in compatible_identities} - {study}
    return {identity: studies[compatible[identity]] for identity in identities.values()}


def _list_results(study: _Study, failures_by_scope: dict[str | None, list[UnreadFile]]) -> list[ResultFiles]:
    """Return the results of `study`: for each rule, one result or one for each image."""
    results = []
    headerless = [file for scope in (ANYWHERE, *study.containers) for file in failures_by_scope.get(scope, ())]
    failures = sorted(study.failures + headerless, key=lambda file: file.skipped.file)
    for rule in dict.fromkeys(image.rule for image in study.images.values()):
        indices = [index for index, image in study.images.items() if image.rule == rule]
        headers = [study.images[index].header for index in indices]
        is_in_study = rule.joins_images or get_study_key(headers[0])
        unused = resolve_relevance(failures, rule.content, headers) if is_in_study else []
        is_ambiguous = any(image.rule == rule for other in study.compatible_studies for image in other.images.values())
        for image_indices in [indices] if rule.joins_images else [[index] for index in indices]:
            results.append(ResultFiles(image_indices, study.index, unused, is_ambiguous))
    return results
