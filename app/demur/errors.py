"""Demur's exception hierarchy and error codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from pydantic import BaseModel, ConfigDict


class DemurError(Exception):
    """The base class of errors that a user can fix. The message says how."""


class BundleError(DemurError):
    """A model bundle is missing, damaged or of a newer format."""


class DeviceError(DemurError):
    """The requested device cannot run the models."""


class InferenceError(DemurError):
    """A model returned an invalid output, such as NaN."""


class DataError(DemurError):
    """A training or evaluation dataset is invalid."""


class StoreError(DemurError):
    """The records database is unavailable, full, locked or of an incompatible format."""


class Code(StrEnum):
    """The reason why a file or request was rejected. The values are part of the HTTP contract."""

    EMPTY_INPUT = "empty_input"
    MALFORMED_REQUEST = "malformed_request"
    INVALID_PARAMETER = "invalid_parameter"
    UNAUTHORIZED = "unauthorized"
    NOT_ACCEPTABLE = "not_acceptable"
    UPLOAD_TIMEOUT = "upload_timeout"
    CLIENT_LEFT = "client_left"
    OVERLOADED = "overloaded"
    TOO_LARGE = "too_large"
    DECODING_TIMEOUT = "decoding_timeout"
    UNSUPPORTED_FORMAT = "unsupported_format"
    UNSUPPORTED_ENCODING = "unsupported_encoding"
    NOT_AN_IMAGE = "not_an_image"
    INCOMPLETE_FILE = "incomplete_file"
    UNREADABLE_FILE = "unreadable_file"
    UNSUPPORTED_MODALITY = "unsupported_modality"
    UNSUPPORTED_BODY_PART = "unsupported_body_part"
    UNSUPPORTED_VIEW = "unsupported_view"
    FOR_PROCESSING = "for_processing"
    DUPLICATE = "duplicate"
    REJECTED_INSTANCE = "rejected_instance"
    OWN_OUTPUT = "own_output"
    NO_MODEL = "no_model"
    NO_READABLE_FILE = "no_readable_file"
    NOT_FOUND = "not_found"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    TOO_SMALL = "too_small"
    UNSUPPORTED_SPECIES = "unsupported_species"
    UNSUPPORTED_SERIES = "unsupported_series"
    FORBIDDEN = "forbidden"
    UNAVAILABLE = "unavailable"
    INVALID_OUTCOME = "invalid_outcome"
    CONFLICT = "conflict"
    INTERNAL_ERROR = "internal_error"


class SkippedFile(BaseModel):
    """A file that produced no result, with the reason."""

    model_config = ConfigDict(frozen=True)

    file: str
    code: Code
    detail: str


class CodedError(DemurError):
    """An error with a machine-readable `code`. `detail` may quote the input, so it must never be logged."""

    def __init__(self, code: Code, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class InputError(CodedError):
    """A file or option is invalid. In a request with other files, an invalid file is skipped."""


class RequestError(CodedError):
    """The whole request fails, regardless of the content of its files."""


class NothingReadError(InputError):
    """No input file produced a result. `skipped` has the reason for each file."""

    def __init__(self, code: Code, detail: str, skipped: list[SkippedFile]) -> None:
        super().__init__(code, detail)
        self.skipped = skipped


@contextmanager
def translate_decoding_errors(subject: str) -> Iterator[None]:
    """Re-raise any parser or codec exception as an InputError whose message names `subject`."""
    try:
        yield
    except DemurError:
        raise
    except MemoryError as error:
        raise InputError(Code.TOO_LARGE, f"The {subject} needs more memory than there is.") from error
    except Exception as error:
        raise InputError(Code.UNREADABLE_FILE, f"The {subject} cannot be read: {error}") from error
