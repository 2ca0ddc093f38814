"""Limits on a connection, which uvicorn doesn't set: without them a silent client could keep it for ever."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_SECONDS = 10
"""From the connection's start, or its last response, until a request's headers are complete."""
READ_SECONDS = 10
"""For a client to take what has been written to it, once the system's buffers are full."""
MAX_HEADER_BYTES = 64 << 10
_LAST_BUFFER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which also hangs up on a client that stalls."""

    _header_timer: asyncio.TimerHandle | None = None
    _read_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # `None` outside a request's headers

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # any byte that the system won't take starts the timer
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._header_timer)
        _cancel(self._read_timer)

    def data_received(self, data: bytes) -> None:
        within_headers = self._header_bytes is not None
        super().data_received(data)
        if within_headers and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers may have {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_headers()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_timer = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._read_timer)

    def shutdown(self) -> None:
        """The server finishes the requests that it has, and one whose body is still arriving isn't among them.

        The system's buffer takes megabytes, which would hide for long that a client has stopped reading.
        """
        if not self.transport.is_closing():
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LAST_BUFFER_BYTES)
        super().shutdown()
        if self.cycle is not None and self.cycle.more_body:
            self.transport.close()

    def _await_headers(self) -> None:
        _cancel(self._header_timer)
        self._header_timer = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
