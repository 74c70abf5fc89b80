"""The messages between a parent and its child process.

The child sends one empty `RpcReply` when it is ready, then one `RpcReply` for each `RpcRequest`. A message is a pickle.
The binary payloads of a request follow its pickle as raw bytes, so that a large file is streamed and not copied.
"""

import pickle
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_MAX_TRACEBACK_FRAMES = 5


class RemoteError(Exception):
    """An unexpected exception in a child process. `args` is the result of `summarise_traceback` there."""


@dataclass(frozen=True)
class RpcRequest:
    message: Any
    payload_sizes: tuple[int, ...]


@dataclass(frozen=True)
class RpcReply:
    """The handler's return value, or the type and arguments of the exception that it raised."""

    value: Any = None
    error_type: type[Exception] | None = None
    error_args: tuple[Any, ...] = ()

    def unwrap(self) -> Any:
        """Return `value`, or raise the handler's exception."""
        if self.error_type is not None:
            # Raising a stored exception would make a reference cycle that keeps the caller's file in memory.
            raise self.error_type(*self.error_args)
        return self.value


def send_message(stream: IO[bytes], message: RpcRequest | RpcReply, chunks: Iterable[bytes] = ()) -> None:
    """Write `message` and then the payload bytes in `chunks`, and flush `stream`."""
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.writelines(chunks)
    stream.flush()


def receive_message(stream: IO[bytes]) -> Any:
    """Read the next message. Raises `EOFError` if the stream ends before the message does."""
    try:
        return pickle.load(stream)
    except pickle.UnpicklingError as error:
        raise EOFError("The stream ended inside a message.") from error


def summarise_traceback(error: BaseException) -> list[str]:
    """Return the type name of `error` and its innermost frames as "file:line".

    The message is omitted, because it can quote patient data.
    """
    if isinstance(error, RemoteError):
        return list(error.args)
    frames = traceback.extract_tb(error.__traceback__)[-_MAX_TRACEBACK_FRAMES:]
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
    return [type(error).__name__, *locations]
