"""The parent's side of the RPC protocol: starts a child process, calls it and stops it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from demur.processes.protocol import RpcReply, RpcRequest, receive_message, send_message

_SEND_BUFFER_BYTES = 1 << 20
# A process raises these on itself. Any other signal was sent to it.
_CRASH_SIGNAL_NAMES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")
_CRASH_SIGNALS = {member.value for member in signal.Signals if member.name in _CRASH_SIGNAL_NAMES}


class ProcessExitError(Exception):
    """The child process could not start, or exited without a reply."""

    def __init__(self, *, has_crashed: bool = False) -> None:
        super().__init__("The child process crashed." if has_crashed else "The child process is not running.")
        self.has_crashed = has_crashed  # it failed by itself during a call; False if it was killed or never started


class RpcTimeoutError(Exception):
    """A call exceeded its timeout, and the child process was killed."""


class RpcProcess:
    """A child process that runs `serve_requests`. One thread calls it at a time; any thread may call `kill`."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None, *, new_session: bool = False) -> None:
        """Start `python -m module` with the additional variables in `environment`, and return while it loads.

        With `new_session`, Ctrl-C does not reach it. Raises `ProcessExitError` if the operating system cannot
        start it.
        """
        try:
            self._process = _spawn_connected(module, {**os.environ, **(environment or {})}, new_session)
        except OSError as error:
            raise ProcessExitError from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._is_ready = False
        self._finalizer = weakref.finalize(self, _terminate_process, self._process)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        """Block until the child accepts requests. Raises `ProcessExitError` if it exits first."""
        if self._is_ready:
            return
        try:
            receive_message(self._replies)
        except OSError, EOFError:
            self.close()
            raise ProcessExitError from None
        self._is_ready = True

    def call(
        self,
        message: object,
        payload_sizes: Sequence[int] = (),
        chunks: Iterable[bytes] = (),
        timeout_s: float | None = None,
    ) -> Any:
        """Send a request, and return the handler's result or raise its exception.

        `chunks` yields the payloads' bytes in order, split anywhere. `timeout_s` excludes the child's start-up. The
        process is closed if the call raises `ProcessExitError`, `RpcTimeoutError` or an exception from `chunks`.
        """
        self.wait_until_ready()
        with self._kill_after(timeout_s) as timed_out:
            try:
                send_message(self._requests, RpcRequest(message, tuple(payload_sizes)), chunks)
                reply: RpcReply = receive_message(self._replies)
            except OSError, EOFError:
                exit_code = self._process.wait()
                self.close()
                if timed_out.is_set():
                    raise RpcTimeoutError from None
                raise ProcessExitError(has_crashed=exit_code >= 0 or -exit_code in _CRASH_SIGNALS) from None
            except BaseException:  # the child is still waiting for the rest of the request
                self.close()
                raise
        return reply.unwrap()

    def kill(self) -> None:
        """Kill the process without waiting, so that a call in progress raises `ProcessExitError`."""
        self._process.kill()

    def close(self) -> None:
        """Kill the process, close its streams and wait for it to exit. A second call does nothing."""
        self._finalizer()

    @contextmanager
    def _kill_after(self, timeout_s: float | None) -> Iterator[threading.Event]:
        """Kill the process if the block takes longer than `timeout_s`. The yielded event is set if it did."""
        timed_out = threading.Event()
        if timeout_s is None:
            yield timed_out
            return

        def handle_timeout() -> None:
            timed_out.set()
            self.kill()

        timer = threading.Timer(timeout_s, handle_timeout)
        timer.start()
        try:
            yield timed_out
        finally:
            timer.cancel()


def _spawn_connected(module: str, environment: Mapping[str, str], new_session: bool) -> subprocess.Popen[bytes]:
    """Start `module`, and return a process whose `stdin` and `stdout` are connected to it."""
    if sys.platform == "win32":  # where a socket cannot be a standard stream
        return _spawn_module(module, environment, new_session, subprocess.PIPE)
    # A socket copies a file in half the time of the largest pipe, and the kernel caps an oversized buffer silently.
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket:  # the parent's descriptor stays open until its two file objects close
        parent_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        process = _spawn_module(module, environment, new_session, child_socket.fileno())
        process.stdin = parent_socket.makefile("wb")
        process.stdout = parent_socket.makefile("rb")
    return process


def _spawn_module(
    module: str, environment: Mapping[str, str], new_session: bool, stream: int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=stream,
        stdout=stream,
        stderr=subprocess.DEVNULL,  # codec warnings quote patient data
        env=environment,
        start_new_session=new_session,
    )


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # closes the streams and waits
        process.kill()
