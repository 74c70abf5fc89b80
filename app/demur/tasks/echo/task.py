"""Runs the echo network on each clip and builds an `EchoResult`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundles.loading import Bundle
from demur.imaging.dicom.header import ImageContent, ImageHeader
from demur.imaging.preview import encode_preview
from demur.imaging.reader import DecodedImage
from demur.imaging.ultrasound.clip import Clip, ExcludedClip
from demur.inference.engine import Device, Engine, Tensors
from demur.inference.job import Job
from demur.inputs.grouping import GroupingRule
from demur.inputs.unread import UnreadFile
from demur.schemas.model_card import VIEW_NETWORK, EchoCard, Precision
from demur.schemas.options import EchoViews, GroupBy, PredictOptions
from demur.schemas.preprocessing import Preprocessing
from demur.schemas.results import ABSTAIN, ECHO_FINDING, ClipExclusionReason, ClipResult, EchoResult, Reason
from demur.tasks.base import FileInference, Task, describe_incomplete_study
from demur.tasks.echo import fusion
from demur.tasks.echo.decision import ABSTENTION_DETAILS, StudyGrade, compute_study_grade, map_to_grades
from demur.tasks.echo.views import ViewSelection, select_view


class EchoTask(Task[EchoCard, ClipResult]):
    """An echo bundle, with one engine for each view-specific output, and one for its view classifier."""

    reasons = (*ABSTENTION_DETAILS, Reason.INCOMPLETE_STUDY)

    def __init__(self, bundle: Bundle[EchoCard], device: Device, allowed: list[Precision] | None) -> None:
        super().__init__(bundle, device, allowed)
        network = self.card.network
        guard_outputs = ["features"] if network.guard else []
        self._engine_by_output = {
            name: self._open_engine(bundle, [name, *guard_outputs])
            for name in network.view_outputs.values() or ["logits"]
        }
        self.engine = self.engines[0]
        self._view_engine: Engine | None = None
        if classifier := self.card.auxiliary.get(VIEW_NETWORK):
            self._view_engine = self._open_auxiliary_engine(bundle, VIEW_NETWORK)
            self.preprocessings.append(classifier.preparation)
        # A network with no guard is an imported one, whose users sort their clips into directories by view.
        self._has_view_directories = not network.guard

    def supports_image(self, image: DecodedImage) -> bool:
        return isinstance(image, Clip | ExcludedClip)

    def get_initial_preprocessings(self) -> list[Preprocessing]:
        """Return only the view classifier's, if there is one: most clips of an exam are never graded."""
        return self.preprocessings[-1:]

    def complete_image(
        self, file: str, image: DecodedImage, options: PredictOptions, job: Job, decode: Callable[[], DecodedImage]
    ) -> DecodedImage:
        """Classify the view of `image`, and preprocess it for the grading network only if that view is selected."""
        if not isinstance(image, Clip) or not (probabilities := self._compute_view_probabilities(image, job)):
            return image
        clip = replace(image, view_probabilities=probabilities)
        if self._select_view(clip, self.get_directory_view(file) or options.views, job).reason:
            return clip
        complete = decode()
        return replace(complete, view_probabilities=probabilities) if isinstance(complete, Clip) else complete

    def infer_image(self, file: str, image: Clip | ExcludedClip, options: PredictOptions, job: Job) -> ClipResult:
        result = self.classify_clip(file, image, self.get_directory_view(file) or options.views, job)
        if not options.previews or isinstance(image, ExcludedClip):
            return result
        # An exam has many more clips of other views than graded ones, so each of those gets a single frame.
        pixels = image.pixels if result.used or image.view_frames is None else image.view_frames[:1]
        return result.model_copy(update={"preview": encode_preview(pixels)})

    def classify_clip(self, file: str, clip: Clip | ExcludedClip, declared: EchoViews | None, job: Job) -> ClipResult:
        """Grade `clip`, or exclude it. `declared` is the view that the caller gave, if any.

        The service, calibration and evaluation all select clips with this method.
        """
        network = self.card.network
        if network.simulated and not clip.header.simulated:
            return _exclude_clip(file, ClipExclusionReason.NO_CLINICAL_MODEL)
        age_years = get_patient_age_years(clip.header)
        if age_years is not None and age_years < network.min_age_years:
            return _exclude_clip(file, ClipExclusionReason.PAEDIATRIC)
        if isinstance(clip, ExcludedClip):
            return _exclude_clip(file, clip.reason)
        if not (self.card.calibration or network.fusion):
            return _exclude_clip(file, ClipExclusionReason.NOT_CALIBRATED)
        selection = self._select_view(clip, declared, job)
        if selection.reason:
            return _exclude_clip(file, selection.reason, selection)
        output_by_view: dict[Any, str] = network.view_outputs
        output_name = output_by_view.get(selection.view) if output_by_view else "logits"
        if not output_name:
            return _exclude_clip(file, ClipExclusionReason.VIEW_UNVERIFIED, selection)
        # Frames or windows run one by one. The mean of their logits has the scale of a single run.
        inputs = clip.pixels.reshape(-1, *network.preparation.input_shape)
        outputs = _infer_mean(self._engine_by_output[output_name], inputs, job)
        logits = outputs[output_name]
        if network.knows_views and not declared and logits[-1] < 0:
            return _exclude_clip(file, ClipExclusionReason.OTHER_VIEW, selection)
        if network.guard and not network.guard.is_positive(outputs["features"]):
            return _exclude_clip(file, ClipExclusionReason.OUTSIDE_DOMAIN, selection)
        return ClipResult(
            file=file,
            used=True,
            view=selection.view,
            view_probability=selection.probability,
            probabilities=map_to_grades(self.card, fusion.compute_softmax(logits[: len(network.labels)])),
        )

    def get_grouping_rule(self, options: PredictOptions) -> GroupingRule:
        return GroupingRule(
            ImageContent.ULTRASOUND,
            joins_images=True,
            groups_by_directory=options.group is GroupBy.FOLDER,
            has_view_directories=self._has_view_directories,
        )

    def build_result(
        self,
        inferences: list[FileInference[ClipResult]],
        unused: list[UnreadFile],
        options: PredictOptions,
        *,
        is_ambiguous: bool = False,
    ) -> EchoResult:
        clips = [inference.item for inference in inferences]
        if any(clip.reason is ClipExclusionReason.PAEDIATRIC for clip in clips):
            # A clip without age tags is of the same patient, so its probabilities are withheld too.
            exclusion = {"used": False, "reason": ClipExclusionReason.PAEDIATRIC, "probabilities": None}
            clips = [clip.model_copy(update=exclusion) if clip.used else clip for clip in clips]
        grade = compute_study_grade(self.card, clips)
        incomplete_detail = describe_incomplete_study(unused, is_ambiguous)
        is_ungradable = grade.reason in (Reason.NO_CLINICAL_MODEL, Reason.NOT_CALIBRATED)
        is_worst_grade = grade.severity == self.card.network.labels[-1]
        if incomplete_detail and not (is_ungradable or is_worst_grade):
            grade = StudyGrade(reason=Reason.INCOMPLETE_STUDY, detail=incomplete_detail)
        fields = self._build_common_fields(inferences, is_complete=incomplete_detail is None)
        return EchoResult(clips=clips, **vars(grade), **fields)

    def get_possible_decisions(self) -> dict[str, list[str]]:
        return {ECHO_FINDING: [*self.card.network.labels, ABSTAIN]}

    def get_directory_view(self, file: str) -> EchoViews | None:
        """Return the view that the name of the directory of `file` declares, if any."""
        name = PurePosixPath(file).parent.name.lower()
        return EchoViews(name) if self._has_view_directories and name in (EchoViews.PLAX, EchoViews.PSAX) else None

    def _compute_view_probabilities(self, clip: Clip, job: Job) -> dict[str, float] | None:
        """Return the view classifier's probability of each view, or None if there is no classifier for `clip`."""
        if self._view_engine is None or clip.view_frames is None:
            return None
        probabilities = _infer_mean(self._view_engine, clip.view_frames, job)["probabilities"].clip(0, 1)
        return dict(zip(self.card.auxiliary[VIEW_NETWORK].labels, probabilities.tolist(), strict=True))

    def _select_view(self, clip: Clip, declared: EchoViews | None, job: Job) -> ViewSelection:
        """Select by the view classifier. Without one, a clip needs a declared view, a view output or cardiac tags."""
        if probabilities := clip.view_probabilities or self._compute_view_probabilities(clip, job):
            return select_view(probabilities, declared, clip.header.is_other_organ)
        network = self.card.network
        is_admitted = declared or network.knows_views or (clip.header.is_cardiac and not network.guard)
        return ViewSelection(declared, reason=None if is_admitted else ClipExclusionReason.VIEW_UNVERIFIED)


def get_patient_age_years(header: ImageHeader) -> float | None:
    """Return the age of the heart in a clip, or None if it is unknown. A fetus or a child of unknown age has 0."""
    return 0 if header.is_paediatric else header.age_years


def _infer_mean(engine: Engine, inputs: NDArray[Any], job: Job) -> Tensors:
    """Return each output of `engine`, averaged over `inputs`."""
    runs = job.infer(engine, inputs)
    return {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}


def _exclude_clip(file: str, reason: ClipExclusionReason, selection: ViewSelection | None = None) -> ClipResult:
    """Return the result of an excluded clip. It has a view only if `selection` is the classifier's."""
    if selection is None or selection.probability is None:
        return ClipResult(file=file, used=False, reason=reason)
    return ClipResult(file=file, used=False, reason=reason, view=selection.view, view_probability=selection.probability)
