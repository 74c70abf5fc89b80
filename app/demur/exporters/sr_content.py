"""The content tree of a Structured Report: TID 1500, with the impressions and the priority first."""

from collections.abc import Iterator

from demur.exporters import codes
from demur.exporters.identifiers import derive_result_uid, derive_uid, get_image_reference
from demur.exporters.sr_items import (
    Relationship,
    encode_children,
    encode_code,
    encode_container,
    encode_image,
    encode_number,
    encode_polyline,
    encode_text,
    encode_uid,
)
from demur.imaging.dicom.header import OUTPUT_MARK
from demur.schemas.results import ABSTAIN, CardiothoracicRatio, FlatVerdict, Priority, Reason, Result, SourceImage

_SELF_EXPLANATORY_REASONS = (Reason.LOW_CONFIDENCE, Reason.LOW_EVIDENCE)  # their detail restates the numbers


def encode_content_tree(results: list[Result]) -> bytes:
    """Return the root's Content Sequence for the `results` of one study, the most urgent result first."""
    results = sorted(results, key=_get_urgency_rank)
    summary = [
        *map(_encode_impression, results),
        encode_code(Relationship.CONTAINS, codes.PRIORITY, codes.get_priority_code(results[0].priority)),
    ]
    has_one_model = len({result.model for result in results}) == 1
    measurements = _encode_algorithm(results[0]) if has_one_model else []
    for result in results:
        # What all groups have in common is stated once: the algorithm above them, and the images with the impression.
        algorithm = [] if has_one_model else _encode_algorithm(result)
        images = [] if len(results) == 1 else _encode_images(Relationship.CONTAINS, _list_used_sources(result))
        result_uid = derive_result_uid(result)
        measurements += [
            _encode_group(result_uid, name, [*algorithm, *items]) for name, items in _iter_groups(result, images)
        ]
    return encode_children(
        [
            encode_code(Relationship.CONCEPT_MODIFIER, codes.LANGUAGE, codes.ENGLISH),
            encode_code(Relationship.OBSERVATION_CONTEXT, codes.OBSERVER_TYPE, codes.DEVICE),
            encode_uid(Relationship.OBSERVATION_CONTEXT, codes.DEVICE_UID, derive_uid(OUTPUT_MARK)),
            encode_code(Relationship.CONCEPT_MODIFIER, codes.PROCEDURE_REPORTED, codes.IMAGING),
            encode_container(codes.QUALITATIVE_EVALUATIONS, summary),
            encode_container(codes.IMAGING_MEASUREMENTS, measurements),
        ]
    )


def _get_urgency_rank(result: Result) -> tuple[int, int]:
    """Sort by priority and then by abstentions, so that a report never opens with its most reassuring image."""
    abstention_count = sum(verdict.decision == ABSTAIN for verdict in result.iter_verdicts())
    return list(Priority).index(result.priority), -abstention_count


def _list_used_sources(result: Result) -> list[SourceImage]:
    reasons = result.list_exclusion_reasons()
    return [source for source, reason in zip(result.sources, reasons, strict=True) if not reason]


def _encode_images(relationship: Relationship, sources: list[SourceImage]) -> list[bytes]:
    return [encode_image(relationship, codes.MEASUREMENT_SOURCE, *get_image_reference(source)) for source in sources]


def _encode_impression(result: Result) -> bytes:
    images = _encode_images(Relationship.INFERRED_FROM, _list_used_sources(result))
    return encode_text(Relationship.CONTAINS, codes.IMPRESSION, result.impression, images)


def _encode_algorithm(result: Result) -> list[bytes]:
    """Return TID 4019, Algorithm Identification."""
    model = result.model
    settings = "".join(f"{name}={value:g}. " for name, value in result.get_settings().items())
    parameters = f"{settings}Trained on: {model.trained_on.rstrip('.')}. {codes.DISCLAIMER}"
    return [
        encode_text(Relationship.CONCEPT_MODIFIER, codes.ALGORITHM_NAME, model.name),
        encode_text(Relationship.CONCEPT_MODIFIER, codes.ALGORITHM_VERSION, model.version),
        encode_text(Relationship.CONCEPT_MODIFIER, codes.ALGORITHM_PARAMETERS, parameters),
    ]


def _encode_group(result_uid: str, name: str, items: list[bytes]) -> bytes:
    """Return TID 1501, a measurement group."""
    tracking = [
        encode_text(Relationship.OBSERVATION_CONTEXT, codes.TRACKING_IDENTIFIER, name),
        encode_uid(Relationship.OBSERVATION_CONTEXT, codes.TRACKING_UID, derive_uid(result_uid, name)),
    ]
    return encode_container(codes.MEASUREMENT_GROUP, [*tracking, *items])


def _iter_groups(result: Result, images: list[bytes]) -> Iterator[tuple[str, list[bytes]]]:
    """Yield the name and items of a group for each verdict, the ratio and each exclusion reason."""
    for verdict in result.iter_reported_verdicts():
        yield verdict.finding, [*_iter_verdict_items(verdict), *images]
    if ratio := result.get_cardiothoracic_ratio():
        yield codes.CARDIOTHORACIC_RATIO.value, [_encode_ratio(ratio, result.sources[ratio.film or 0])]
    sources = list(zip(result.list_exclusion_reasons(), result.sources, strict=True))
    for reason in sorted({reason for reason, _ in sources if reason}):
        excluded = [source for source_reason, source in sources if source_reason == reason]
        cause = encode_code(Relationship.CONTAINS, codes.EXCLUDED_IMAGE, codes.make_private_code(reason))
        yield f"left_out_{reason}", [cause, *_encode_images(Relationship.CONTAINS, excluded)]


def _iter_verdict_items(verdict: FlatVerdict) -> Iterator[bytes]:
    if site := codes.get_site_code(verdict):
        side = codes.get_side_code(verdict)
        laterality = [encode_code(Relationship.CONCEPT_MODIFIER, codes.LATERALITY, side)] if side else []
        yield encode_code(Relationship.CONCEPT_MODIFIER, codes.FINDING_SITE, site, laterality)
    # The finding is a name and never a value, because a parser that lists coded values would report it as present.
    finding = codes.get_finding_code(verdict.finding)
    yield encode_code(Relationship.CONTAINS, finding, codes.get_decision_code(verdict.decision))
    for concept, value in codes.list_numeric_values(verdict):
        yield encode_number(concept, value, codes.NO_UNITS)
    if verdict.reason:
        yield encode_code(Relationship.CONTAINS, codes.ABSTENTION, codes.make_private_code(verdict.reason))
    if verdict.detail and not verdict.is_not_excluded and verdict.reason not in _SELF_EXPLANATORY_REASONS:
        yield encode_text(Relationship.CONTAINS, codes.COMMENT, verdict.detail)


def _encode_ratio(ratio: CardiothoracicRatio, source: SourceImage) -> bytes:
    """Return the ratio with its two lines, the heart's first, in the pixel coordinates of `source`."""
    (image,) = _encode_images(Relationship.SELECTED_FROM, [source])
    width = int(source.tags["Columns"])
    height = int(source.tags["Rows"])
    lines = [
        encode_polyline(codes.MEASUREMENT_SOURCE, [(x * width, y * height) for x, y in line], image)
        for line in (ratio.heart, ratio.thorax)
    ]
    return encode_number(codes.CARDIOTHORACIC_RATIO, round(ratio.value, codes.DECIMALS), codes.RATIO_UNIT, lines)
