"""Uvicorn's HTTP/1.1 protocol, with fixes for connection resets and for bodies lost on `Upgrade`."""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_DRAINED_BYTES = 100_000_000  # per request whose response has already been sent


class DrainingHttpProtocol(HttpToolsProtocol):
    """The protocol of one connection.

    An early rejection is sent at once. The rest of the request body is then drained, because a client that sends its
    whole body before reading would otherwise get a broken pipe instead of the response.
    """

    def __init__(self, *arguments: Any, drain_timeout_s: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._drain_timeout_s = drain_timeout_s
        self._in_body = self._close_after_body = False
        self._drained_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_close(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()  # uvicorn leaves the timer running after a reset
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Feed `data` to the parser. Unlike in uvicorn, only complete headers or a complete body stop the timeout."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def _parse_without_upgrade(self, remaining_data: bytes | memoryview) -> None:
        """Parse the request again without its `Upgrade` header, at which httptools stops before the body."""
        method = self.parser.get_method()
        version = self.parser.get_http_version().encode()
        if method == b"CONNECT":
            return self.send_400_response("Demur is no proxy.")
        fields = b"".join(b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)  # the old parser accepts no data after `Connection: close`
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return self.data_received(b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, fields) + remaining_data)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._unset_keepalive_if_required()
        super().on_headers_complete()
        self._in_body = True
        self._drained_bytes = 0
        self.cycle.transport = cast(asyncio.Transport, _LingeringTransport(self))

    def on_body(self, body: bytes) -> None:
        if self.cycle.response_complete:
            self._drain(len(body))
        elif self.cycle.body:
            self.cycle.body = self.cycle.body if isinstance(self.cycle.body, bytearray) else bytearray(self.cycle.body)
            super().on_body(body)
        else:  # uvicorn would copy it into a buffer, and out again
            self.cycle.body = body  # type: ignore[assignment]
            super().on_body(b"")

    def _drain(self, size: int) -> None:
        self._drained_bytes += size
        if self._drained_bytes > _MAX_DRAINED_BYTES:
            self.transport.close()
        elif not self.flow.read_paused:  # one read per event loop iteration, so health probes still run
            self.flow.pause_reading()
            self.loop.call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._in_body = False
        if self._close_after_body:
            self.transport.close()
        elif self.cycle.response_complete:
            self._schedule_close(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:
            self.cycle.body = bytearray()
            if self._in_body and not self.transport.is_closing():
                self._schedule_close(self._drain_timeout_s)

    def close_when_drained(self) -> None:
        """Close the transport, after the request body has been drained if it is still arriving."""
        if self._in_body and self.cycle.response_complete:
            self._close_after_body = True
        else:
            self.transport.close()

    def _schedule_close(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)


class _LingeringTransport:
    """A transport whose `close` waits for the body to drain. Closing a socket with unread data resets it."""

    def __init__(self, protocol: DrainingHttpProtocol) -> None:
        self.write = protocol.transport.write
        self.is_closing = protocol.transport.is_closing
        self.close = protocol.close_when_drained
