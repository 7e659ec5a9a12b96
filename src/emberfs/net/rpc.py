"""What callers and handlers see of a call, whichever carrier brings it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, Protocol, cast

from google.protobuf.message import Message

from emberfs.errors import RpcError
from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Code
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.runtime.tally import Tally

log = logging.getLogger(__name__)

Buffer = bytes | bytearray | memoryview
"""Contiguous bytes; a memoryview has format "B"."""
NO_PAYLOAD = memoryview(b"")
Sink = memoryview | list[memoryview]
"""Where a reply's payload shall go: one place, or several that are not empty, in turn."""


@dataclass(slots=True)
class FilePart:
    """Cached bytes of a file. The peer gets them as they are when it receives them."""

    descriptor: int
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size


Part = Buffer | FilePart


@dataclass(slots=True)
class Call(Generic[RequestT]):
    request: RequestT
    payload: memoryview = NO_PAYLOAD
    reply_payload: Sequence[Part] = ()
    """Set by the handler."""
    user: User | None = None
    """None if the caller has the cluster's own token."""


@dataclass(slots=True)
class Reply(Generic[ReplyT]):
    message: ReplyT
    payload: memoryview = NO_PAYLOAD


class Channels(Protocol):
    """Calls to any address, over connections made on demand."""

    async def call(
        self,
        address: str,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        timeout_seconds: float,
        payload: Sequence[Buffer] = (),
        sink: Sink | None = None,
    ) -> Reply[ReplyT]:
        """One attempt; raises RpcError.

        A reply's payload of exactly the size of `sink` lands there. A carrier may ignore a list; if
        it fills one, the reply has no payload. Neither `payload` nor `sink` is changed after the
        call has ended, however it ends.
        """

    async def close(self) -> None: ...


Admit = Callable[[User, Method[Any, Any] | None], Awaitable[None]]
"""Raises RpcError unless the user's token is still in force."""
_Handler = Callable[..., Awaitable[Message]]


class Handlers:
    """A service's methods. A handler is cancelled at its caller's deadline."""

    def __init__(self, admit: Admit | None = None) -> None:
        """Without `admit`, no user's token is accepted."""
        self.tallies: dict[str, Tally] = {}
        self.eager: set[int] = set()
        self._admit = admit
        self._by_number: dict[int, tuple[Method[Any, Any], _Handler, Tally]] = {}

    def add(
        self,
        method: Method[RequestT, ReplyT],
        handler: Callable[[Call[RequestT]], Awaitable[ReplyT]],
        *,
        eager: bool = False,
    ) -> None:
        """An `eager` handler may begin without a task; see `runtime.eager.begin`."""
        if eager:
            self.eager.add(method.number)
        tally = self.tallies[method.name] = Tally(moves_bytes=method.bulk)
        self._by_number[method.number] = (method, handler, tally)

    def __iter__(self) -> Iterator[Method[Any, Any]]:
        return (method for method, _, _ in self._by_number.values())

    async def admit(self, user: User, method: Method[Any, Any] | None = None) -> None:
        if self._admit:
            await self._admit(user, method)
        if not self._admit or (method and not method.for_users):
            name = method.name if method else "this call"
            raise RpcError(
                Code.FORBIDDEN, f"a user's token may not do that ({name}); use the cluster's own"
            )

    async def ask(self, method: Method[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """The service's own call, which is not counted."""
        return cast(ReplyT, await self._by_number[method.number][1](Call(request)))

    async def dispatch(
        self, user: User | None, number: int, message: bytes, payload: memoryview = NO_PAYLOAD
    ) -> tuple[bytes, Sequence[Part]]:
        """Raises RpcError, or DecodeError if the message is malformed."""
        if number not in self._by_number:
            raise RpcError(Code.INVALID, "the service at this address has no such method")
        method, handler, tally = self._by_number[number]
        began, call = perf_counter(), None
        try:
            if user:
                await self.admit(user, method)
            call = Call(method.request.FromString(message), payload, user=user)
            reply = (await handler(call)).SerializeToString()
        except RpcError as error:
            tally.errors[Code.Name(error.code)] += 1
            raise
        except asyncio.CancelledError:
            tally.errors["CANCELLED"] += 1
            raise
        except Exception as error:
            if call is None:
                tally.errors["INVALID"] += 1
                raise
            tally.errors["INTERNAL"] += 1
            log.exception("%s failed", method.name)
            raise RpcError(Code.INTERNAL, f"{method.name} failed: {error!r}") from error
        finally:
            tally.count(began)
        if payload:
            tally.received_bytes += len(payload)
        for part in call.reply_payload:
            tally.sent_bytes += len(part)
        return reply, call.reply_payload


class Service(Protocol):
    def handlers(self) -> Handlers: ...

    async def run(self) -> None:
        """Does the service's background work until cancelled."""
