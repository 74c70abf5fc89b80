"""Admission control: limits concurrent requests and their bytes in memory. Only received bytes count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from demur.errors import Code, RequestError

# A request up to SMALL_BYTES is presumed to be a radiograph. Larger requests cannot use the capacity reserved for
# these.
SMALL_REQUEST_BYTES = 100_000_000
SMALL_REQUEST_RESERVE_BYTES = 500_000_000


def make_overloaded_error() -> RequestError:
    """Return the error for a 429 response."""
    return RequestError(Code.OVERLOADED, "Demur is busy. Send the request again after Retry-After seconds.")


class AdmissionController:
    """Tracks the request slots and bytes in use."""

    def __init__(self, max_requests: int, max_body_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_body_bytes = max_body_bytes
        self.reservations: set[Reservation] = set()
        self._lock = threading.RLock()  # reentrant: garbage collection can release bytes while it is held

    @property
    def held_bytes(self) -> int:
        return sum(reservation.held_bytes for reservation in list(self.reservations))

    def has_slot(self, declared_bytes: int) -> bool:
        """Return whether a request of `declared_bytes` can be admitted. Large requests get at most half the slots."""
        reservations = list(self.reservations)
        if declared_bytes > SMALL_REQUEST_BYTES:
            large_count = sum(reservation.is_large for reservation in reservations)
            if 2 * large_count >= self._max_requests:
                return False
        return len(reservations) < self._max_requests

    @contextmanager
    def admit(self, declared_bytes: int) -> Iterator[Reservation]:
        """Reserve a slot for the duration of the context, or raise a 429 error."""
        reservation = Reservation(self, is_large=declared_bytes > SMALL_REQUEST_BYTES)
        with self._lock:
            if not self.has_slot(declared_bytes):
                raise make_overloaded_error()
            self.reservations.add(reservation)
        try:
            yield reservation
        finally:
            with self._lock:
                self.reservations.remove(reservation)

    def require_capacity(self, reservation: Reservation, size: int) -> None:
        """Raise a 413 or 429 error unless `reservation` can hold `size` more bytes."""
        requested_bytes = reservation.held_bytes + size
        if requested_bytes > self._max_body_bytes:  # a retry cannot succeed
            limit = f"{self._max_body_bytes / 1e6:,.0f} MB"
            raise RequestError(Code.TOO_LARGE, f"With its inner zips, the request is larger than the limit of {limit}.")
        with self._lock:
            # Rejected requests are about to end. Counting them could reject both of two uploads that each fit alone.
            other_bytes = [
                other.held_bytes for other in self.reservations if other is not reservation and not other.rejected
            ]
            large_bytes = sum(held_bytes for held_bytes in other_bytes if held_bytes > SMALL_REQUEST_BYTES)
            exceeds_large_limit = (
                requested_bytes > SMALL_REQUEST_BYTES and large_bytes + requested_bytes > self._max_body_bytes
            )
            exceeds_total_limit = (
                sum(other_bytes) + requested_bytes > self._max_body_bytes + SMALL_REQUEST_RESERVE_BYTES
            )
            if exceeds_large_limit or exceeds_total_limit:
                reservation.rejected = True
                raise make_overloaded_error()

    def adjust_held_bytes(self, reservation: Reservation, size: int) -> None:
        """Add `size` bytes to `reservation`, or release them if `size` is negative."""
        with self._lock:
            if size > 0:
                self.require_capacity(reservation, size)
            reservation.held_bytes += size


class Reservation:
    """The slot and bytes of an admitted request. Any remaining bytes are released when the request ends."""

    def __init__(self, admission: AdmissionController, is_large: bool) -> None:
        self._admission = admission
        self.is_large = is_large
        self.held_bytes = 0
        self.rejected = False

    def check_capacity(self, size: int) -> None:
        """Raise if `size` more bytes would not fit now, so the client can skip the upload. Reserves nothing."""
        self._admission.require_capacity(self, size)

    def reserve(self, size: int) -> None:
        self._admission.adjust_held_bytes(self, size)

    def release(self, size: int) -> None:
        self._admission.adjust_held_bytes(self, -size)
