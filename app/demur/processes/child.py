"""The child's side of the RPC protocol."""

import os
import signal
import sys
from collections.abc import Callable
from typing import IO, Any

from demur.processes.core_dumps import forbid_core_dumps
from demur.processes.protocol import RemoteError, RpcReply, receive_message, send_message, summarise_traceback

RequestHandler = Callable[[Any, list[bytes]], Any]  # takes a request's message and its payloads


def serve_requests(handler: RequestHandler, expected_error: type[Exception]) -> None:
    """Answer requests from standard input with `handler`, until the parent closes the stream.

    An `expected_error` is raised again in the parent. Any other exception reaches it as a `RemoteError`.
    """
    forbid_core_dumps()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keeps what a library prints out of the replies
    send_message(replies, RpcReply())
    while _serve_next_request(sys.stdin.buffer, replies, handler, expected_error):
        pass


def _serve_next_request(
    requests: IO[bytes], replies: IO[bytes], handler: RequestHandler, expected_error: type[Exception]
) -> bool:
    """Answer one request, and release its payloads. Return False if `requests` has ended."""
    try:
        request = receive_message(requests)
    except EOFError:
        return False
    try:
        payloads = [requests.read(size) for size in request.payload_sizes]
        reply = RpcReply(handler(request.message, payloads))
    except expected_error as error:
        reply = RpcReply(error_type=type(error), error_args=error.args)
    except MemoryError:
        # The input limits bound a request's memory, so the host is short of it. Exit as the OOM killer would end it.
        os.kill(os.getpid(), signal.SIGKILL)
        raise
    except Exception as error:
        reply = RpcReply(error_type=RemoteError, error_args=tuple(summarise_traceback(error)))
    send_message(replies, reply)
    return True
