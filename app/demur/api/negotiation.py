"""Content negotiation: selects the response writer from the Accept header."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response

from demur.errors import Code, InputError
from demur.exporters.writers import JSON, Writer
from demur.schemas.options import PredictOptions
from demur.schemas.results import Prediction

_WILDCARDS = ("*/*", "application/*")


@dataclass(frozen=True)
class ResponseFormat:
    """The result of content negotiation."""

    options: PredictOptions  # the prediction options that the writer requires
    render: Callable[[Prediction], Response]  # runs in a thread


def negotiate_response_format(request: Request, options: PredictOptions, writers: dict[str, Writer]) -> ResponseFormat:
    """Select the writer for `request`. Runs before the body is read, so a 406 needs no upload."""
    accepted = rank_media_types(request, writers)
    preferred_writer = writers[accepted[0]]
    fallback_writer = writers[preferred_writer.fallback] if preferred_writer.fallback in accepted else preferred_writer
    return ResponseFormat(
        fallback_writer.adjust_options(options), partial(_render_response, preferred_writer, fallback_writer, options)
    )


def _render_response(
    preferred_writer: Writer, fallback_writer: Writer, options: PredictOptions, prediction: Prediction
) -> Response:
    """Serialize `prediction` with `preferred_writer`, or with `fallback_writer` if the former rejects it."""
    try:
        document = preferred_writer.write(prediction, preferred_writer.adjust_options(options))
    except InputError:
        if fallback_writer is preferred_writer:
            raise
        document = fallback_writer.write(prediction, fallback_writer.adjust_options(options))
    return Response(document.body, headers=document.headers, media_type=document.media_type)


def rank_media_types(request: Request, offered: Collection[str]) -> list[str]:
    """Return the acceptable types among `offered`, best first by their RFC 9110 weights.

    A wildcard means JSON, and ranks below an explicit type of the same weight.
    """
    ranks: dict[str, tuple[float, bool]] = {}
    header = ",".join(request.headers.getlist("accept")).strip() or JSON
    for entry in header.lower().split(","):
        name = entry.partition(";")[0].strip()
        weight = re.search(r";\s*q=([01](\.\d*)?)", entry)
        rank = (float(weight[1]) if weight else 1, name not in _WILDCARDS)
        if name in _WILDCARDS:
            ranks.setdefault(JSON, rank)
        elif name in offered:
            ranks[name] = rank
    if not (accepted := [media_type for media_type in ranks if ranks[media_type][0]]):
        raise InputError(Code.NOT_ACCEPTABLE, f"Demur answers in {', '.join(offered)}.")
    return sorted(accepted, key=ranks.__getitem__, reverse=True)
