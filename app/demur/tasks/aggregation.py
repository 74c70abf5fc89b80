"""Builds a prediction from the outcomes of single files."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from demur.errors import Code, InputError, NothingReadError, SkippedFile
from demur.imaging.dicom.peek import RejectedInstance
from demur.inputs.grouping import ImageFile, group_files
from demur.inputs.unread import FileFailure
from demur.schemas.options import PredictOptions
from demur.schemas.results import Prediction, Result
from demur.tasks.base import FileInference, Task
from demur.tasks.impression import build_impression
from demur.tasks.priority import DEFAULT_URGENT_FINDINGS, compute_priority

AnyTask = Task[Any, Any]


@dataclass(frozen=True)
class FileSuccess:
    """A file that `task` has run its network on."""

    task: AnyTask
    inference: FileInference[Any]


@dataclass(frozen=True)
class TracedResult:
    """A result with the network outputs that it was built from."""

    result: Result
    inferences: tuple[FileInference[Any], ...]


@dataclass(frozen=True)
class TracedPrediction:
    """A prediction with the network outputs of each result, which the records store keeps."""

    prediction: Prediction
    results: list[TracedResult]  # in the order of `prediction.results`


def aggregate_results(outcomes: Iterable[FileSuccess | FileFailure], options: PredictOptions) -> Prediction:
    """Return the prediction for `outcomes`. Raises `InputError` if there is no result."""
    return trace_results(outcomes, options).prediction


def trace_results(
    outcomes: Iterable[FileSuccess | FileFailure],
    options: PredictOptions,
    earlier_failures: Iterable[FileFailure] = (),
    rejected_instances: Iterable[RejectedInstance] = (),
    *,
    urgent_findings: Collection[str] = DEFAULT_URGENT_FINDINGS,
) -> TracedPrediction:
    """Group `outcomes` into studies and build their results. Raises `InputError` if there is no result.

    `earlier_failures` and `rejected_instances` are passed to `group_files`, and `urgent_findings` to
    `compute_priority`.
    """
    outcomes = list(outcomes)
    successes = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, FileSuccess)}
    files = [_to_image_file(outcome, options) if isinstance(outcome, FileSuccess) else outcome for outcome in outcomes]
    grouping = group_files(files, earlier_failures, rejected_instances)
    if not grouping.results:
        raise make_nothing_read_error(grouping.skipped)

    traced = []
    listed_ids: set[int] = set()  # by object identity, because uploads may share a name
    for result_files in grouping.results:
        task = successes[result_files.image_indices[0]].task
        inferences = [successes[index].inference for index in result_files.image_indices]
        result = task.build_result(inferences, result_files.unused, options, is_ambiguous=result_files.is_ambiguous)
        sources = tuple(replace(source, study_index=result_files.study_index) for source in result.sources)
        fields = {
            "sources": sources,
            "impression": build_impression(result),
            "priority": compute_priority(result, urgent_findings),
        }
        traced.append(TracedResult(result.model_copy(update=fields), tuple(inferences)))
        excluded = set(zip(result.files, result.list_exclusion_reasons(), strict=True))
        irrelevant = [file.skipped for file in result_files.unused if not file.may_affect_result]
        listed_ids.update(id(file) for file in irrelevant if (file.file, file.code) in excluded)
    results = [traced_result.result for traced_result in traced]
    # A file that a result lists, such as a study's lateral view, is not repeated in `skipped`.
    skipped = [file for file in grouping.skipped if id(file) not in listed_ids]
    return TracedPrediction(Prediction(results=results, skipped=skipped), traced)


def make_nothing_read_error(skipped: list[SkippedFile]) -> InputError:
    """Return the error for an input that gave no result."""
    if not skipped:
        return InputError(Code.EMPTY_INPUT, "There is no file to read.")
    if len(skipped) == 1:
        return NothingReadError(skipped[0].code, skipped[0].detail, skipped)
    return NothingReadError(Code.NO_READABLE_FILE, f"None of the {len(skipped)} files can be read.", skipped)


def _to_image_file(success: FileSuccess, options: PredictOptions) -> ImageFile:
    inference = success.inference
    rule = success.task.get_grouping_rule(options)
    return ImageFile(
        inference.file, inference.header, rule, inference.digest, inference.container, inference.archive_index
    )
