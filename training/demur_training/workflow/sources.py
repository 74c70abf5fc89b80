"""The labelled data of each site: a table of files, a sheet with its export, or the service's records."""

from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.bundles.loading import Bundle
from demur.errors import DataError
from demur.schemas.model_card import Card
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.datasets.cohort import Cohort
from demur_training.datasets.pacs_export import PacsExport, reject_study_sheet
from demur_training.datasets.splits import reject_split_overlap, select_split_rows
from demur_training.workflow.task import AnyTrainingTask, LabelledDataset, WorkflowOptions

if TYPE_CHECKING:
    pass


_SQLITE_MAGIC = b"SQLite format 3\0"


class LabelledSource:
    """Labelled data from a table of files, a sheet with its export, or the service's records.

    `validate` is called with the data as soon as their fingerprints are known and again once they are scored, and may
    raise. A user cannot select among records, so patients with a file in `calibrated_on` are excluded from those.
    """

    dataset: LabelledDataset

    def __init__(
        self,
        task: AnyTrainingTask,
        card: Card,
        data: str,
        request: WorkflowOptions,
        splits: tuple[str, ...],
        validate: Callable[[Any], None],
        calibrated_on: Set[int] = frozenset(),
    ) -> None:
        self._task = task
        self._card = card
        self._request = request
        self._splits = splits
        self._validate = validate
        self._table: LabelledDataset | None = None
        self._export: PacsExport | None = None
        self.cohort: Cohort | None = None
        findings = task.get_findings(card, request)
        self.has_files = not _is_store(data)
        if not self.has_files:
            from demur_training.datasets.records import read_records_cohort

            request.reject_options("Records need no images", "images", "views", "boxes", "blank", "split", "subgroup")
            self.cohort = read_records_cohort(data, card, findings, calibrated_on)
        elif request.images:
            request.reject_options("Boxes name files, and a sheet does not", "boxes")
            self._export = PacsExport(Path(data), request.images, findings, request.blank, request.views)
        else:
            request.reject_options("A table of files gives their views itself", "views")
            try:
                table = task.read_dataset(card, Path(data), request)
            except DataError:
                reject_study_sheet(Path(data))
                raise
            self._table = task.validate_dataset(
                card, table.select_rows(select_split_rows(table.rows, request.split, splits))
            )
            self._accept(self._table)

    def score(self, served: Any) -> Any:
        if self._table is not None:
            scored = self._task.score_dataset(served, self._table, self._request)
            self._accept(scored.data)  # again, now that its pixels are known
            return scored
        if self._export:
            cohort = self._export.build_cohort(served)
            reject_split_overlap(cohort.rows, "patient", "patient")
            self.cohort = cohort.select_rows(select_split_rows(cohort.rows, self._request.split, self._splits))
        assert self.cohort is not None
        scored = self._task.score_cohort(self._card, self.cohort, self._request)
        self._accept(scored.data)
        return scored

    def _accept(self, labelled: LabelledDataset) -> None:
        self._validate(labelled)
        self.dataset = labelled


class LabelledSites:
    """The data of a command: the first site, then each of `request.also`, which are tables of files or records."""

    def __init__(
        self,
        task: AnyTrainingTask,
        bundle: Bundle[Card],
        first: LabelledSource,
        request: WorkflowOptions,
        splits: tuple[str, ...],
        validate: Callable[[Any], None],
    ) -> None:
        self._task = task
        self._bundle = bundle
        # Options that describe the first site's files or labels do not apply to the others.
        site_request = replace(request, images=None, boxes=None, split=None, finding=(), sensitivity=None, normal=None)
        self.sources = [first]
        for data in request.also:
            blank = None if _is_store(data) else request.blank
            self.sources.append(
                LabelledSource(task, bundle.card, data, replace(site_request, blank=blank), splits, validate)
            )
        self.has_files = any(source.has_files for source in self.sources)

    def score(self, served: Any) -> Any:
        sites = [source.score(served) for source in self.sources]
        owners: dict[int, LabelledSource] = {}
        for source in self.sources:
            for file, fingerprint in source.dataset.rows[["file", "fingerprint"]].itertuples(index=False):
                if owners.setdefault(fingerprint, source) is not source:
                    raise DataError(f"{file} is in the data of two sites. Each --also must have its own patients.")
        return self._task.join_sites(self._bundle.card, sites, DatasetFingerprints.load(self._bundle.files))


def _is_store(data: str) -> bool:
    if "://" in data or not Path(data).is_file():
        return "://" in data
    with suppress(OSError), Path(data).open("rb") as stream:
        return stream.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    return False  # the table reader reports the cause
