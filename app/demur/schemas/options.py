"""The options of one prediction, which are the same for HTTP, the CLI and Python."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from demur.errors import Code, InputError

DEFAULT_TAU = 0.4


class GroupBy(StrEnum):
    FOLDER = "folder"
    STUDY = "study"


class EchoViews(StrEnum):
    PARASTERNAL = "parasternal"
    PLAX = "plax"
    PSAX = "psax"


OPTION_HELP = {
    "tau": "A finding abstains when its uncertainty is above this.",
    "group": "folder: clips with no study tags form one study for each directory. study: one chest result for a study.",
    "views": "Declares that every clip is of that view. Parasternal is PLAX or PSAX.",
    "heat_maps": "Adds a heat map to each chest finding, and to a DICOM report a summary of each radiograph.",
    "previews": "Adds what the network was given, as a PNG, to each radiograph and clip.",
    "supersedes": "For a DICOM answer: the SOPInstanceUID of each earlier report that the new one replaces.",
}
_Uid = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)+$", max_length=64)]


class PredictOptions(BaseModel):
    # Unknown names are rejected, so that a misspelt option does not silently get the default.
    model_config = ConfigDict(frozen=True, extra="forbid")

    tau: Annotated[float, Field(ge=0, le=1, allow_inf_nan=False, description=OPTION_HELP["tau"])] = DEFAULT_TAU
    group: Annotated[GroupBy | None, Field(description=OPTION_HELP["group"])] = None
    views: Annotated[EchoViews | None, Field(description=OPTION_HELP["views"])] = None
    heat_maps: Annotated[bool, Field(description=OPTION_HELP["heat_maps"])] = False
    previews: Annotated[bool, Field(description=OPTION_HELP["previews"])] = False
    supersedes: Annotated[tuple[_Uid, ...], Field(description=OPTION_HELP["supersedes"])] = ()


class SummaryOptions(PredictOptions):
    """Options that, with heat maps, also keep each radiograph at display resolution, for its summary capture."""


def parse_options(**values: object) -> PredictOptions:
    """Return validated options. Raises `InputError` for an unknown or invalid one."""
    try:
        return PredictOptions.model_validate(values)
    except ValidationError as error:
        raise make_invalid_options_error(error.errors()) from None


def make_invalid_options_error(errors: Iterable[Mapping[str, Any]]) -> InputError:
    """Return the error for Pydantic's `errors`. It names each option and its rule, and never echoes the value."""
    detail = "; ".join(f"{_get_option_name(error['loc'])}: {error['msg']}" for error in errors)
    return InputError(Code.INVALID_PARAMETER, f"{detail}.")


def _get_option_name(location: Iterable[str | int]) -> str:
    """Return the option's name in a Pydantic error `location`, which ends in an index for a repeated option."""
    return [part for part in location if isinstance(part, str)][-1]
