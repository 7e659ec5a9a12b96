"""Just enough HTTP for monitoring: one GET per connection, for the bearer of a valid token."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple, cast

from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Network

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 8 << 10
MAX_REPLY_BYTES = 1 << 20
"""That `get` accepts."""
MAX_CONNECTIONS = 64
"""A further one ends the oldest, so that idle connections cannot shut a scraper out."""
CONNECTION_SECONDS = 10.0

_END_OF_HEAD = b"\r\n\r\n"


class Page(NamedTuple):
    content_type: str
    body: bytes
    status: HTTPStatus = HTTPStatus.OK


Pages = Mapping[str, Callable[[], Awaitable[Page]]]
"""By path. They may raise RpcError."""


def json_page(document: object) -> Page:
    return Page("application/json", json.dumps(document).encode())


def _refusal(status: HTTPStatus, message: str) -> Page:
    return Page("text/plain; charset=utf-8", f"{message}\n".encode(errors="replace"), status)


class _Exchange(asyncio.BufferedProtocol):
    def __init__(self, server: "HttpServer") -> None:
        self._server = server
        self._buffer = bytearray(MAX_REQUEST_BYTES)
        self._filled = 0
        self._answering: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        exchanges = self._server.exchanges
        if len(exchanges) >= MAX_CONNECTIONS:
            oldest = next(iter(exchanges))
            del exchanges[oldest]
            oldest.transport.abort()
        exchanges[self] = None
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(CONNECTION_SECONDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.exchanges.pop(self, None)
        self._timer.cancel()
        if self._answering:
            self._answering.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._answering:
            return
        self._filled += nbytes
        end = self._buffer.find(_END_OF_HEAD, 0, self._filled)
        if end >= 0 or self._filled == MAX_REQUEST_BYTES:
            head = self._buffer[:end].decode("latin-1") if end >= 0 else None
            self._filled = 0  # Whatever else arrives lands there, and is ignored.
            self._answering = asyncio.create_task(self._answer(head))

    async def _answer(self, head: str | None) -> None:
        page = await self._server.answer(head)
        lines = [
            f"HTTP/1.1 {page.status.value} {page.status.phrase}",
            f"Content-Type: {page.content_type}",
            f"Content-Length: {len(page.body)}",
            "Connection: close",
        ]
        if page.status == HTTPStatus.UNAUTHORIZED:
            lines.append("WWW-Authenticate: Bearer")
        if not self.transport.is_closing():
            self.transport.write("\r\n".join(lines).encode() + _END_OF_HEAD + page.body)
            self.transport.close()


class HttpServer:
    def __init__(self, admit: Callable[[str], Awaitable[None]], pages: Pages) -> None:
        """`admit` raises RpcError unless the token is valid."""
        self.exchanges: dict[_Exchange, None] = {}
        self._admit = admit
        self._pages = pages

    def accept(self) -> asyncio.BufferedProtocol:
        return _Exchange(self)

    def close(self) -> None:
        for exchange in list(self.exchanges):
            exchange.transport.abort()

    async def answer(self, head: str | None) -> Page:
        """`head` is None if it was too long."""
        if head is None:
            message = f"the request is too long; send at most {MAX_REQUEST_BYTES} bytes"
            return _refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        first, *fields = head.split("\r\n")
        words = first.split(" ")
        if len(words) != 3 or words[0] != "GET" or not words[2].startswith("HTTP/1."):
            return _refusal(HTTPStatus.BAD_REQUEST, "only GET is served; send GET /metrics")
        headers = {name.lower(): value for name, _, value in (f.partition(":") for f in fields)}
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer" or not token:
            message = "there is no token; send the header Authorization: Bearer TOKEN"
            return _refusal(HTTPStatus.UNAUTHORIZED, message)
        try:
            await self._admit(token.strip())
            if page := self._pages.get(words[1].partition("?")[0]):
                return await page()
            return _refusal(HTTPStatus.NOT_FOUND, "there is no such page; ask for /metrics")
        except RpcError as error:
            refused = error.code in (Code.UNAUTHENTICATED, Code.FORBIDDEN)
            status = HTTPStatus.UNAUTHORIZED if refused else HTTPStatus.SERVICE_UNAVAILABLE
            return _refusal(status, error.message)
        except Exception:
            # Being watched must not be able to end a service.
            log.exception("a monitoring page failed")
            return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the page failed; see the log")


class _Fetch(asyncio.BufferedProtocol):
    def __init__(self, request: bytes) -> None:
        self.transport: asyncio.Transport | None = None
        self.received = bytearray()
        self.ended = asyncio.Event()
        self._request = request
        self._buffer = memoryview(bytearray(16 << 10))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.write(self._request)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.received += self._buffer[:nbytes]
        if self.transport and len(self.received) > MAX_REPLY_BYTES:
            self.received.clear()
            self.transport.abort()


async def get(network: Network, address: str, path: str, token: str) -> bytes:
    """A page of an HttpServer. Raises OSError, and sets no time limit."""
    fetch = _Fetch(
        f"GET {path} HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
    )
    try:
        await network.connect(address, fetch)
        await fetch.ended.wait()
    finally:
        if fetch.transport and not fetch.ended.is_set():
            fetch.transport.abort()
    head, _, body = bytes(fetch.received).partition(_END_OF_HEAD)
    if not head.startswith(b"HTTP/1.1 200 "):
        raise OSError(body[:300].decode(errors="replace").strip() or "it closed the connection")
    return body
