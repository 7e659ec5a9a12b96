"""A session: the lease under which a client writes, and keeps unlinked files alive."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from emberfs.client.failures import os_error
from emberfs.client.meta_servers import MetaServers
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import CloseSessionRequest, OpenSessionRequest, Renewal, SessionLease
from emberfs.proto.methods import CLOSE_SESSION, OPEN_SESSION, RENEW_SESSION
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal, Tasks

CLOSE_SECONDS = 2.0


class Session:
    def __init__(
        self, runtime: Runtime, servers: MetaServers, lease: SessionLease, sent_at: float
    ) -> None:
        self.id = lease.session
        self.expired = False
        self.held: dict[int, None] = {}
        """The ids of the files that are open under this session."""
        self.round = lease.round
        """The collector's latest round that we know of."""
        self.reported_round = lease.round
        self._now = runtime.clock.monotonic
        self._servers = servers
        self._lease = lease
        self._sent_at = sent_at
        self._pinned_rounds: Counter[int] = Counter()
        self._last_request = 0
        self._unfinished: dict[int, None] = {}
        self._trouble: RpcError | None = None
        self._wanted = Signal()
        self._answered = Signal()

    @property
    def valid(self) -> bool:
        # Timed from the send, not the reply: meta's count began no earlier than that.
        return not self.expired and self._now() < self._sent_at + self._lease.lease_seconds

    async def confirm(self, timeout_seconds: float) -> bool:
        """Whether the session has lived until now. After a lapse only meta can tell."""
        deadline = self._now() + timeout_seconds
        while not (self.valid or self.expired):
            refused = self._trouble and self._trouble.code == Code.UNAUTHENTICATED
            if refused or self._now() >= deadline:
                silent = RpcError(Code.TIMED_OUT, "no meta server answered; see `emberfs status`")
                raise os_error(self._trouble or silent)
            self._wanted.notify()
            await self._answered.wait(deadline - self._now())
        return not self.expired

    def expire(self) -> None:
        self.expired = True
        self._answered.notify()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Nothing that is looked up within is collected before the block ends.

        A file that was still linked when the block began is unlinked in this round or a later one,
        and goes only once we have reported a round after that.
        """
        pinned = self.round
        self._pinned_rounds[pinned] += 1
        try:
            yield
        finally:
            self._pinned_rounds[pinned] -= 1
            if not self._pinned_rounds[pinned]:
                del self._pinned_rounds[pinned]

    def begin_request(self) -> int:
        self._last_request += 1
        self._unfinished[self._last_request] = None
        return self._last_request

    def finish_request(self, request_id: int) -> None:
        self._unfinished.pop(request_id, None)

    async def keep_alive(self) -> None:
        sequence = 0
        while not self.expired:
            await self._wanted.wait(max(self._sent_at + self._lease.renew_seconds - self._now(), 0))
            sequence += 1
            self.reported_round = min(self._pinned_rounds, default=self.round)
            renewal = Renewal(
                session=self.id,
                sequence=sequence,
                round=self.reported_round,
                held=self.held,
                finished_below=next(iter(self._unfinished), self._last_request + 1),
            )
            sent_at = self._now()
            try:
                lease = await self._servers.call(
                    RENEW_SESSION, renewal, sent_at + self._lease.lease_seconds
                )
            except RpcError as error:
                self._trouble = error
                if error.code == Code.SESSION_EXPIRED:
                    self.expire()
                elif not error.transient:
                    await asyncio.sleep(self._lease.renew_seconds)
            else:
                self._lease, self._sent_at, self._trouble = lease, sent_at, None
                self.round = max(self.round, lease.round)
                self._answered.notify()


class Sessions:
    """A client's current session: opened on first need, and again after one has ended."""

    def __init__(
        self,
        runtime: Runtime,
        servers: MetaServers,
        tasks: Tasks,
        name: str,
        timeout_seconds: float,
    ) -> None:
        self.latest: Session | None = None
        self._runtime = runtime
        self._servers = servers
        self._tasks = tasks
        self._name = name
        self._timeout_seconds = timeout_seconds
        self._opening: asyncio.Task[Session | RpcError] | None = None

    async def current(self) -> Session:
        session = self.latest
        if session and (session.valid or await session.confirm(self._timeout_seconds)):
            return session
        if self.latest is not session:
            return await self.current()
        if self._opening is None:
            self._opening = self._tasks.spawn(self._open())
        outcome = await asyncio.shield(self._opening)
        if isinstance(outcome, RpcError):
            raise os_error(outcome)
        return outcome

    async def _open(self) -> Session | RpcError:
        sent_at = self._runtime.clock.monotonic()
        try:
            lease = await self._servers.call(
                OPEN_SESSION, OpenSessionRequest(client=self._name), sent_at + self._timeout_seconds
            )
        except RpcError as error:
            return error
        finally:
            self._opening = None
        self.latest = Session(self._runtime, self._servers, lease, sent_at)
        self._tasks.spawn(self.latest.keep_alive())
        return self.latest

    async def close(self) -> None:
        session = self.latest
        if session is None or session.expired:
            return
        session.expire()
        deadline = self._runtime.clock.monotonic() + min(CLOSE_SECONDS, self._timeout_seconds)
        with suppress(RpcError):  # Then its lease ends it.
            await self._servers.call(
                CLOSE_SESSION, CloseSessionRequest(session=session.id), deadline
            )
