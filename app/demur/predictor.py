"""`Predictor`: the entry point from files to results for HTTP, the CLI and Python."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self, cast

from demur.bundles.loading import BundleLocation, load_bundles
from demur.errors import Code, DemurError, InputError
from demur.imaging.limits import MIN_SIDE_PX
from demur.imaging.preview import encode_png
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.radiograph.rendering import DisplayPreprocessing
from demur.imaging.reader import DecodedImage, read_image
from demur.inference.cores import count_available_cores
from demur.inference.engine import Device
from demur.inference.job import Job
from demur.inputs.archives import expand_archives
from demur.inputs.files import InputFile, InputSource, compute_fingerprint, iter_source_files
from demur.inputs.unread import FileFailure, make_file_failure
from demur.processes.decoder_pool import DecoderPool
from demur.schemas.options import DEFAULT_TAU, PredictOptions, SummaryOptions, parse_options
from demur.schemas.preprocessing import Preprocessing, RadiographPreprocessing
from demur.schemas.results import Prediction
from demur.tasks import open_task
from demur.tasks.aggregation import AnyTask, FileSuccess, TracedPrediction, trace_results
from demur.tasks.base import FileInference
from demur.tasks.priority import resolve_urgent_findings

_MAX_DEFAULT_DECODERS = 16
_DISPLAY_PREPROCESSING = DisplayPreprocessing(size=1536)
_SUMMARY_PREPROCESSING = DisplayPreprocessing(size=1024)


class Predictor:
    """Loads the models once. One instance serves any number of threads, until `close` or the end of a `with`.

    It cannot be used in a forked child process, where the engines' threads do not exist.
    """

    def __init__(
        self,
        models: BundleLocation | Sequence[BundleLocation] | None = None,
        device: str = "auto",
        *,
        f32: bool = False,
        decoding_timeout_s: float | None = None,
        decoders: int | None = None,
        fingerprints: bool = False,
        urgent_findings: str | Sequence[str] | None = None,
    ) -> None:
        """Load `models` on `device`.

        Args:
            models: A bundle, a directory of bundles, `chest`, `echo`, or a list of those. By default both shipped ones.
            device: `auto`, `cpu` or `cuda`.
            f32: Use f32 even where a bundle's parity record allows a faster precision.
            decoding_timeout_s: If set, decode in worker processes, so that a codec that hangs or crashes fails only
                its own file.
            decoders: How many files are decoded concurrently. By default one for each core, up to 16.
            fingerprints: Hash each file, which the records store needs.
            urgent_findings: The findings whose positive makes a result `urgent`. By default DEMUR_URGENT_FINDINGS, or
                without it pneumothorax and the worst grade of aortic stenosis.
        """
        self.tasks: list[AnyTask] = []
        self._workers: DecoderPool | None = None
        self._computes_fingerprints = fingerprints
        self._decoder_count = decoders or min(count_available_cores(), _MAX_DEFAULT_DECODERS)
        self._is_closed = False
        self._owner_pid = os.getpid()
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            if decoding_timeout_s:
                self._workers = DecoderPool(self._decoder_count, decoding_timeout_s)
            for bundle in load_bundles(models):
                self.tasks.append(open_task(bundle, Device(device), [] if f32 else None))
            self.urgent_findings = resolve_urgent_findings(urgent_findings, self.tasks)
            if self._workers:
                self._workers.wait_until_ready()
            cleanup.pop_all()
        self._preprocessings = list(
            dict.fromkeys(spec for task in self.tasks for spec in task.get_initial_preprocessings())
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the decoder processes and the engines' threads. In a forked child, leave the parent's running."""
        self._is_closed = True
        if os.getpid() != self._owner_pid:
            return
        if self._workers:
            self._workers.close()
        for task in self.tasks:
            task.close()

    def predict(
        self,
        *sources: InputSource,
        tau: float = DEFAULT_TAU,
        group: str | None = None,
        views: str | None = None,
        heat_maps: bool = False,
        previews: bool = False,
    ) -> Prediction:
        """Return the prediction for `sources`: paths of files, directories and zips, or a file's bytes.

        Raises `InputError` if an option is invalid or no file can be read.
        """
        options = parse_options(tau=tau, group=group, views=views, heat_maps=heat_maps, previews=previews)
        return self.predict_files(iter_source_files(sources), options)

    def predict_files(self, files: Iterable[InputFile], options: PredictOptions, job: Job | None = None) -> Prediction:
        """Return the prediction for `files`, which may include zips."""
        return self.trace_files(files, options, job).prediction

    def trace_files(
        self, files: Iterable[InputFile], options: PredictOptions, job: Job | None = None
    ) -> TracedPrediction:
        """Return the prediction for `files`, with the network outputs behind each result."""
        job = job or Job()
        outcomes = self.read_files(expand_archives(files, job.hold), options, job)
        return trace_results(outcomes, options, urgent_findings=self.urgent_findings)

    def read_files(
        self, files: Iterable[InputFile], options: PredictOptions, job: Job
    ) -> Iterator[FileSuccess | FileFailure]:
        """Yield the outcome of each file in order. The read-ahead is bounded, so memory use is constant."""
        if os.getpid() != self._owner_pid:
            raise DemurError(
                f"This Predictor was created in process {self._owner_pid} and cannot be used after a fork. "
                "Create one in each process, or share it between threads."
            )
        if self._is_closed:
            raise DemurError("This Predictor is closed.")
        # Not Executor.map(buffersize=): the hash needs its own task, and must be queued before the task that awaits it.
        max_pending = 2 * self._decoder_count
        with ThreadPoolExecutor(max_pending) as pool:
            pending: deque[Future[FileSuccess | FileFailure]] = deque()
            for index, file in enumerate(files):
                file_hash = pool.submit(_hash_file, file) if self._computes_fingerprints else None
                pending.append(pool.submit(self._process_file, file, index, options, job, file_hash))
                pending[-1].add_done_callback(lambda _: job.count_finished_file())
                if len(pending) >= max_pending:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def render_radiograph(self, files: Iterable[InputFile], sha256: str, job: Job) -> bytes:
        """Return a PNG of the radiograph among `files`, or in a zip among them, whose file has the hash `sha256`.

        Runs no network. Raises `InputError` if there is no such file, or if it is not a readable radiograph.
        """
        for file in expand_archives(files, job.hold):
            with job.time_stage("hashing"), suppress(InputError):  # an unreadable file is not the requested one
                if _compute_sha256(file) == sha256:
                    break
        else:
            raise InputError(Code.NOT_FOUND, "No image in the request has the SHA-256 given as sha256.")
        try:
            image = self._decode_file(file, 0, job, [_DISPLAY_PREPROCESSING])
        except InputError as error:
            if error.code is not Code.NO_MODEL:
                raise
            raise InputError(Code.UNSUPPORTED_MODALITY, "The file is a clip. Only a radiograph is rendered.") from error
        return encode_png(cast(Radiograph, image).pixels)

    def _process_file(
        self, file: InputFile, index: int, options: PredictOptions, job: Job, file_hash: Future[int] | None
    ) -> FileSuccess | FileFailure:
        preprocessings = self._preprocessings
        # Without a chest model, a radiograph must still fail as `no_model`.
        if (
            options.heat_maps
            and isinstance(options, SummaryOptions)
            and any(isinstance(preprocessing, RadiographPreprocessing) for preprocessing in preprocessings)
        ):
            preprocessings = [*preprocessings, _SUMMARY_PREPROCESSING]
        try:
            image = self._decode_file(file, index, job, preprocessings)
            (task,) = (task for task in self.tasks if task.supports_image(image))
            decode_fully = partial(self._decode_file, file, index, job, task.preprocessings)
            image = task.complete_image(file.name, image, options, job, decode_fully)
            sha256 = _compute_sha256(file) if options.previews and isinstance(image, Radiograph) else None
        except InputError as error:
            return make_file_failure(file, error)
        pixels = getattr(image, "pixels", None)
        display = image.preprocessed.get(_SUMMARY_PREPROCESSING) if isinstance(image, Radiograph) else None
        inference = FileInference(
            file=file.name,
            header=image.header,
            item=task.infer_image(file.name, image, options, job),
            digest=None if pixels is None else hashlib.sha256(pixels.tobytes()).digest(),
            container=file.container,
            fingerprint=file_hash.result() if file_hash else None,
            archive_index=file.archive_index,
            sha256=sha256,
            display_image=display.pixels if display else None,
        )
        return FileSuccess(task, inference)

    def _decode_file(
        self, file: InputFile, index: int, job: Job, preprocessings: Sequence[Preprocessing]
    ) -> DecodedImage:
        file.validate()
        if self._workers is None:
            return read_image(file.read(), *preprocessings, min_side_px=MIN_SIDE_PX)
        return self._workers.decode(file, index, job, preprocessings, MIN_SIDE_PX)


def _compute_sha256(file: InputFile) -> str:
    file.validate()
    digest = hashlib.sha256()
    for chunk in file.iter_chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _hash_file(file: InputFile) -> int:
    file.validate()
    return compute_fingerprint(file.iter_chunks())
