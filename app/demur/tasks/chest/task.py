"""Runs the chest network and builds a `ChestResult`."""

from dataclasses import replace
from typing import Any

from demur.bundles.loading import Bundle, compute_short_digest, get_shipped_models_directory, load_bundle
from demur.errors import BundleError
from demur.imaging.dicom.header import ImageContent, ImageHeader
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import DecodedImage
from demur.inference.engine import Device
from demur.inference.job import Job
from demur.inputs.grouping import GroupingRule
from demur.inputs.unread import UnreadFile
from demur.schemas.model_card import Card, ChestCard, Precision, get_auxiliary_file
from demur.schemas.options import GroupBy, PredictOptions
from demur.schemas.results import TRIAGE, ChestResult, Decision, RadiographResult, Reason, SourceImage, TriageDecision
from demur.schemas.screening import REJECTION_REASONS, ImageFault, ScreeningHeads, ScreeningResult
from demur.tasks.base import FileInference, Task, describe_incomplete_study
from demur.tasks.chest.anatomy import (
    ANATOMY,
    OUTPUT_SHAPES,
    Anatomy,
    extract_anatomy,
    make_network_input,
    select_source_preprocessing,
)
from demur.tasks.chest.decision import compute_finding_energy, compute_verdicts, merge_radiograph_verdicts
from demur.tasks.chest.heat_maps import render_preview
from demur.tasks.chest.scores import RadiographScores
from demur.tasks.chest.screening import screen_radiograph


class ChestTask(Task[ChestCard, RadiographScores]):
    """A chest bundle. If it lacks screening heads or an anatomy network, it uses the shipped bundle's."""

    reasons = (
        Reason.LOW_EVIDENCE,
        Reason.LOW_CONFIDENCE,
        Reason.OUTSIDE_DOMAIN,
        Reason.INCOMPLETE_STUDY,
        Reason.NOT_CALIBRATED,
        Reason.NOT_VALIDATED,
    )

    def __init__(self, bundle: Bundle[ChestCard], device: Device, allowed: list[Precision] | None) -> None:
        super().__init__(bundle, device, allowed)
        network = self.card.network
        self.engine = self._open_engine(bundle, list(network.outputs))
        has_screening = isinstance(network.screening, ScreeningHeads)
        has_anatomy = ANATOMY in self.card.auxiliary
        shipped = bundle if has_screening and has_anatomy else load_bundle(get_shipped_models_directory() / "chest")
        self._open_screening(bundle if has_screening else shipped)
        self._open_anatomy(bundle if has_anatomy else shipped)

    def _open_screening(self, source: Bundle[Card]) -> None:
        """Use the screening heads of `source`, and its network if it is not this task's bundle."""
        if not (isinstance(source.card, ChestCard) and isinstance(source.card.network.screening, ScreeningHeads)):
            self.close()
            raise BundleError(f"The shipped bundle {source.directory} has no heads to screen images with.")
        self._screening_heads = source.card.network.screening
        self._screening_preprocessing = source.card.network.preparation
        self._screening_engine = None
        if source is not self.bundle:
            self._screening_engine = self._open_engine(source, ["features"])
            self.preprocessings.append(self._screening_preprocessing)
            self.version = compute_short_digest(f"{self.version} {source.version}".encode())

    def _open_anatomy(self, source: Bundle[Card]) -> None:
        """Open the anatomy network of `source`. Its input comes from a preprocessing that runs anyway, if one fits."""
        network = source.card.auxiliary.get(ANATOMY)
        if network is None or network.outputs != OUTPUT_SHAPES:
            self.close()
            raise BundleError(f"The bundle {source.directory} has no anatomy network with the outputs {OUTPUT_SHAPES}.")
        self._anatomy_engine = self._open_auxiliary_engine(source, ANATOMY)
        self._anatomy_preprocessing = select_source_preprocessing(
            [self.card.network.preparation, self._screening_preprocessing]
        )
        if self._anatomy_preprocessing not in self.preprocessings:
            self.preprocessings.append(self._anatomy_preprocessing)
        if source is not self.bundle:
            checksum = source.card.provenance.files[get_auxiliary_file(ANATOMY)]
            self.version = compute_short_digest(f"{self.version} {checksum}".encode())

    def supports_image(self, image: DecodedImage) -> bool:
        return isinstance(image, Radiograph)

    def infer_image(self, file: str, image: Radiograph, options: PredictOptions, job: Job) -> RadiographScores:
        prepared = image.preprocessed[self.card.network.preparation]
        (outputs,) = job.infer(self.engine, [prepared.pixels])
        screening_input = image.preprocessed[self._screening_preprocessing]
        (screening_outputs,) = (
            job.infer(self._screening_engine, [screening_input.pixels]) if self._screening_engine else [outputs]
        )
        screening = screen_radiograph(image, screening_input, self._screening_heads, screening_outputs["features"])
        anatomy = Anatomy() if screening.rejection_reason else self.infer_anatomy(image, job)
        if anatomy.has_several_chests:
            screening = ScreeningResult(REJECTION_REASONS[ImageFault.SEVERAL_RADIOGRAPHS])
        if not (image.header.view or self._screening_heads.ap):  # nothing tells PA from AP
            anatomy = replace(anatomy, ratio=None, ratio_lines=None)
        kept_outputs = {name: output for name, output in outputs.items() if name in ("logits", "evidence", "maps")}
        preview = render_preview(prepared) if options.previews else None
        return RadiographScores(kept_outputs, screening, prepared.box, preview, anatomy)

    def infer_anatomy(self, image: Radiograph, job: Job) -> Anatomy:
        """Run the anatomy network on `image` and interpret its outputs."""
        prepared = image.preprocessed[self._anatomy_preprocessing]
        pixels = make_network_input(prepared.pixels)
        (outputs,) = job.infer(self._anatomy_engine, [pixels])
        row_count, column_count = image.shape
        square_pixel_shape = (round(row_count * image.pixel_aspect), column_count)
        return extract_anatomy(outputs, pixels, prepared.box, square_pixel_shape)

    def get_grouping_rule(self, options: PredictOptions) -> GroupingRule:
        return GroupingRule(ImageContent.FRONTAL_CHEST, joins_images=options.group is GroupBy.STUDY)

    def build_result(
        self,
        inferences: list[FileInference[RadiographScores]],
        unused: list[UnreadFile],
        options: PredictOptions,
        *,
        is_ambiguous: bool = False,
    ) -> ChestResult:
        is_grouped = options.group is GroupBy.STUDY
        incomplete_detail = describe_incomplete_study(unused, is_ambiguous)
        fields = self._build_common_fields(inferences, is_complete=incomplete_detail is None)
        # A result for one image keeps its negatives unless an unread file is known to be of its study. Otherwise one
        # empty file would void every negative in a directory of unrelated radiographs.
        withholds_negatives = is_grouped or any(file.may_affect_result and file.header for file in unused)
        radiographs = [
            compute_verdicts(self.card, inference.item, inference.header, options.tau, heat_maps=options.heat_maps)
            for inference in inferences
        ]
        joined = merge_radiograph_verdicts(radiographs, incomplete_detail if withholds_negatives else None)
        if is_grouped:
            fields["films"] = [
                _describe_radiograph(
                    inference.file, inference.header, preview=inference.item.preview if len(inferences) > 1 else None
                ).model_copy(update={"verdicts": verdicts, "sha256": inference.sha256})
                for inference, verdicts in zip(inferences, radiographs, strict=True)
            ]
            for file in unused:
                if file.header and not file.may_affect_result:
                    fields["films"].append(_describe_radiograph(file.skipped.file, file.header, file.skipped.code))
                    fields["files"].append(file.skipped.file)
                    fields["sources"] += (SourceImage(dict(file.header.tags), None),)
        if len(inferences) == 1:
            (inference,) = inferences
            fields["instance_uid"] = inference.header.instance_uid
            fields["view"] = inference.header.view
            fields["preview"] = inference.item.preview
            fields["sha256"] = inference.sha256
            if any(verdict.probability is not None for verdict in joined.findings.values()):
                fields["energy"] = float(compute_finding_energy(self.card, inference.item.outputs["logits"]))
        return ChestResult(tau=options.tau, **dict(joined), **fields)

    def get_possible_decisions(self) -> dict[str, list[str]]:
        calibration = self.card.calibration
        findings = (*self.card.network.findings, *(calibration.findings if calibration else ()))
        flags = calibration.flags if calibration else ()
        return {
            **{name: list(Decision) for name in findings},
            **{name: [Decision.POSITIVE] for name in flags},
            TRIAGE: list(TriageDecision),
        }

    def describe(self) -> dict[str, Any]:
        network = self.card.network
        screening = "own" if isinstance(network.screening, ScreeningHeads) else network.screening
        return super().describe() | {"size": network.preparation.size, "screening": screening}


def _describe_radiograph(
    file: str, header: ImageHeader, reason: str | None = None, preview: str | None = None
) -> RadiographResult:
    """Return an entry of `ChestResult.films`. `reason` is the skip code of an image that was not used."""
    return RadiographResult(
        file=file, used=not reason, reason=reason, instance_uid=header.instance_uid, view=header.view, preview=preview
    )
