"""A cached routing table."""

import asyncio

from emberfs.chains.managers import Managers
from emberfs.chains.table import Table
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import Routing, RoutingRequest
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal, Tasks

_ASK_SECONDS = 0.25
_PAUSE_SECONDS = 0.05


class Router:
    def __init__(self, runtime: Runtime, managers: Managers) -> None:
        self.table = Table(Routing())
        """Version 0, and empty, until a manager has answered."""
        self._clock = runtime.clock
        self._managers = managers
        self._tasks = Tasks()
        self._answered = Signal()
        self._error: RpcError | None = None
        self._answers = 0

    async def current(self, timeout_seconds: float) -> Table:
        if not self.table.version:
            await self.update(timeout_seconds)
        return self.table

    async def update(self, timeout_seconds: float) -> None:
        deadline = self._clock.monotonic() + timeout_seconds
        answers = self._answers
        while self._answers == answers:
            self.refresh_soon()
            if not await self._answered.wait(max(deadline - self._clock.monotonic(), 0)):
                silent = f"no manager answers at {', '.join(self._managers.addresses)}"
                raise RpcError(Code.UNAVAILABLE, self._error.message if self._error else silent)
            if self._error and not self._error.transient:
                raise RpcError(self._error.code, self._error.message)

    def refresh_soon(self) -> None:
        """Asks in the background, for callers that can go on without a manager."""
        if not self._tasks:
            self._tasks.spawn(self._ask()).add_done_callback(lambda _: self._answered.notify())

    async def _ask(self) -> None:
        request = RoutingRequest(known_version=self.table.version, takes_changes=True)
        try:
            reply = await self._managers.call(
                methods.GET_ROUTING, request, timeout_seconds=_ASK_SECONDS, patient=True
            )
        except RpcError as error:
            self._error = error
            return
        self._error = None
        if reply.routing.version > self.table.version:
            self.table = Table(reply.routing, self.table)
        else:
            await asyncio.sleep(_PAUSE_SECONDS)  # Many failing calls must not flood the manager.
        self._answers += 1

    async def close(self) -> None:
        await self._tasks.close()
