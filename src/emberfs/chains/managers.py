"""Calls to whichever manager leads."""

from collections.abc import Sequence

from emberfs.errors import RpcError
from emberfs.net.rpc import Channels
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff

ATTEMPT_SECONDS = 1.0
"""Short, so that a paused manager is left well within a lease. It grows with each round."""


class Managers:
    def __init__(self, runtime: Runtime, channels: Channels, addresses: Sequence[str]) -> None:
        self.addresses = tuple(addresses)
        self._runtime = runtime
        self._channels = channels
        self._preferred = 0

    async def call(
        self,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        timeout_seconds: float,
        patient: bool = False,
    ) -> ReplyT:
        """With `patient`, an attempt under way may run past the timeout."""
        clock = self._runtime.clock
        started = clock.monotonic()
        deadline = started + timeout_seconds
        backoff = Backoff(self._runtime.random, 0.02)
        while True:
            first = self._preferred
            patience = ATTEMPT_SECONDS + (clock.monotonic() - started) / 4
            for step in range(len(self.addresses)):
                turn = (first + step) % len(self.addresses)
                left = patience if patient else max(deadline - clock.monotonic(), 0.05)
                try:
                    reply = await self._channels.call(
                        self.addresses[turn], method, request, timeout_seconds=min(patience, left)
                    )
                except RpcError as error:
                    if not error.transient:
                        raise
                    if self._preferred == turn:
                        self._preferred = (turn + 1) % len(self.addresses)
                    if clock.monotonic() >= deadline:
                        raise
                else:
                    self._preferred = turn
                    return reply.message
            await backoff.pause()
