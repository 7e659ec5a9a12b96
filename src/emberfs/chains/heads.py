"""Calls to a chain's head, whichever replica that is by now."""

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from emberfs.chains.router import Router
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer, Channels
from emberfs.proto.common_pb2 import Code
from emberfs.proto.methods import Method, ReplyT
from emberfs.proto.storage_pb2 import RemoveRequest, TruncateRequest, WriteRequest
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff

UpdateT = TypeVar("UpdateT", WriteRequest, TruncateRequest, RemoveRequest)

ATTEMPT_SECONDS = 4.0
"""For a first attempt. A head that is merely busy gets longer each time."""
_WATCH_SECONDS = 0.5


class Heads:
    def __init__(
        self, runtime: Runtime, channels: Channels, router: Router, timeout_seconds: float
    ) -> None:
        self._runtime = runtime
        self._channels = channels
        self._router = router
        self._timeout_seconds = timeout_seconds

    async def call(
        self, method: Method[UpdateT, ReplyT], request: UpdateT, payload: Sequence[Buffer] = ()
    ) -> ReplyT:
        """Sets the request's chain version. The request must be safe to repeat."""
        clock = self._runtime.clock
        started = clock.monotonic()
        backoff = Backoff(self._runtime.random)
        await self._router.current(self._timeout_seconds)
        while True:
            waited = clock.monotonic() - started
            patience = min(ATTEMPT_SECONDS + waited, max(self._timeout_seconds - waited, 0.1))
            try:
                return await self._attempt(method, request, payload, patience)
            except RpcError as error:
                if not error.transient:
                    raise
                if clock.monotonic() - started >= self._timeout_seconds:
                    raise RpcError(Code.TIMED_OUT, error.message) from None
            self._router.refresh_soon()
            await backoff.pause()

    def _head(self, chain: int) -> str | None:
        table = self._router.table
        route = table.routes.get(chain)
        return table.addresses[route.serving[0]] if route and route.serving else None

    async def _attempt(
        self,
        method: Method[UpdateT, ReplyT],
        request: UpdateT,
        payload: Sequence[Buffer],
        timeout_seconds: float,
    ) -> ReplyT:
        route = self._router.table.routes.get(request.chain)
        head = self._head(request.chain)
        if not route:
            raise RpcError(Code.STALE_ROUTING, f"the managers know no chain {request.chain}")
        if not head or not route.writable:
            raise RpcError(Code.UNAVAILABLE, route.shortage())
        request.chain_version = route.version
        loop = asyncio.get_running_loop()
        replaced = asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def watch() -> None:
            # A paused head never refuses; only the table tells that it has been replaced.
            nonlocal timer
            if self._head(request.chain) != head:
                replaced.reschedule(loop.time())
            else:
                self._router.refresh_soon()
                timer = loop.call_later(_WATCH_SECONDS / 2, watch)

        timer = loop.call_later(_WATCH_SECONDS, watch)
        try:
            async with replaced:
                reply = await self._channels.call(
                    head, method, request, timeout_seconds=timeout_seconds, payload=payload
                )
        except TimeoutError:
            raise RpcError(Code.STALE_ROUTING, f"{head} no longer heads its chain") from None
        finally:
            timer.cancel()
        return reply.message
