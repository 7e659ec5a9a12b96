"""Calls that any meta server may answer."""

from emberfs.chains.router import Router
from emberfs.errors import RpcError
from emberfs.net.rpc import Channels
from emberfs.proto.common_pb2 import Code
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff, Tasks

FIRST_ATTEMPT_SECONDS = 1.5


class MetaServers:
    """Stays with one server while it answers, and moves on when it does not."""

    def __init__(self, runtime: Runtime, channels: Channels, router: Router, tasks: Tasks) -> None:
        self._runtime = runtime
        self._channels = channels
        self._router = router
        self._tasks = tasks
        self._preferred = ""
        self._refreshing = False

    async def call(
        self, method: Method[RequestT, ReplyT], request: RequestT, deadline: float
    ) -> ReplyT:
        """Repeats the very same request until `deadline` on the monotonic clock."""
        now = self._runtime.clock.monotonic
        backoff = None
        attempt_seconds = FIRST_ATTEMPT_SECONDS
        cause = "too many calls are waiting"
        while (left_seconds := deadline - now()) > 0:
            address = ""
            try:
                if not (table := self._router.table).version:
                    table = await self._router.current(left_seconds)
                if self._preferred not in table.meta_addresses:
                    self._choose(list(table.meta_addresses))
                address = self._preferred
                reply = await self._channels.call(
                    address, method, request, timeout_seconds=min(attempt_seconds, left_seconds)
                )
            except RpcError as error:
                if not error.transient:
                    raise
                cause = error.message
                if error.code == Code.TIMED_OUT:
                    # Short attempts leave a paused server soon; longer ones let slow work finish.
                    attempt_seconds *= 2
                if address:
                    self._leave(address, list(table.meta_addresses))
                if not self._refreshing:
                    self._refreshing = True
                    self._tasks.spawn(self._refresh())
                backoff = backoff or Backoff(self._runtime.random)
                await backoff.pause()
            else:
                return reply.message
        raise RpcError(Code.TIMED_OUT, f"no meta server answered ({cause}); see `emberfs status`")

    def _choose(self, addresses: list[str]) -> None:
        if not addresses:
            raise RpcError(Code.UNAVAILABLE, "none is running")
        self._preferred = self._runtime.random.choice(addresses)

    def _leave(self, address: str, addresses: list[str]) -> None:
        if self._preferred == address:
            self._preferred = addresses[(addresses.index(address) + 1) % len(addresses)]

    async def _refresh(self) -> None:
        """In the background, so that a silent manager does not keep us from the next server."""
        try:
            await self._router.update(2 * FIRST_ATTEMPT_SECONDS)
        except RpcError:
            pass  # The next failed attempt asks again.
        finally:
            self._refreshing = False
