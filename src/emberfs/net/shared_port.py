"""Tells frames, gRPC and HTTP apart by their first byte, so that a service needs only one port.

grpcio cannot adopt a connection, so gRPC's bytes are relayed to its server on a local socket.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from emberfs.net.server import HELLO_SECONDS

_HTTP2_FIRST_BYTE = b"P"
_GET_FIRST_BYTE = b"G"

Accept = Callable[[], asyncio.BufferedProtocol]


class _RelayEnd(asyncio.BufferedProtocol):
    """Copies what one connection receives to another."""

    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other
        self._buffer = memoryview(bytearray(32 << 10))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if not self._other.is_closing():
            self._other.write(bytes(self._buffer[:nbytes]))

    def pause_writing(self) -> None:
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()


class Sorter(asyncio.BufferedProtocol):
    def __init__(
        self, accept_frames: Accept | None, accept_http: Accept | None, grpc_socket: str
    ) -> None:
        """Without `accept_frames` the service is not ready, and the connection is closed."""
        self._accept_frames = accept_frames
        self._accept_http = accept_http
        self._grpc_socket = grpc_socket
        self._first = bytearray(1)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(HELLO_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._first

    def buffer_updated(self, nbytes: int) -> None:
        if not nbytes:
            return
        self._timer.cancel()
        if not self._accept_frames:
            self._transport.abort()
        elif self._first == _HTTP2_FIRST_BYTE:
            self._transport.pause_reading()
            self._relaying = asyncio.create_task(self._relay())
        elif self._first == _GET_FIRST_BYTE and self._accept_http:
            self._hand_over(self._accept_http())
        else:
            self._hand_over(self._accept_frames())

    def _hand_over(self, protocol: asyncio.BufferedProtocol) -> None:
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        memoryview(protocol.get_buffer(1))[:1] = self._first
        protocol.buffer_updated(1)

    async def _relay(self) -> None:
        local = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            local.connect(self._grpc_socket)  # uvloop itself cannot connect to an abstract name.
            inner, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: _RelayEnd(self._transport), sock=local
            )
        except OSError:
            local.close()
            self._transport.abort()
            return
        if self._transport.is_closing():
            inner.close()
            return
        inner.write(_HTTP2_FIRST_BYTE)
        self._transport.set_protocol(_RelayEnd(inner))
        self._transport.resume_reading()
