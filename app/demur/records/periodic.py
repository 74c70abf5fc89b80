"""Background threads for the store's maintenance."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from demur.errors import StoreError

_JOIN_TIMEOUT_S = 2


@contextmanager
def run_periodically(action: Callable[[], object], interval_s: float) -> Iterator[None]:
    """Call `action` in a thread, at once and then every `interval_s`, until the context exits.

    A `StoreError` is ignored, since `demur_records_up` reports it. A call that hangs does not delay process exit.
    """
    stopped = threading.Event()

    def repeat() -> None:
        while True:
            with suppress(StoreError):
                action()
            if stopped.wait(interval_s):
                return

    thread = threading.Thread(target=repeat, name="demur-records", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(_JOIN_TIMEOUT_S)
