"""A client's waits for locks. One long call to meta watches them all."""

import asyncio
import errno
from dataclasses import dataclass

from emberfs.client.failures import failure, os_error, session_expired
from emberfs.client.meta_servers import MetaServers
from emberfs.client.session import Session
from emberfs.errors import RpcError
from emberfs.proto.meta_pb2 import LockWatch
from emberfs.proto.methods import WATCH_LOCKS
from emberfs.runtime import Clock
from emberfs.runtime.tasks import Tasks, settle

MAX_WAITS = 10_000
DEFER_SECONDS = 5.0
"""How long a wait stays behind an earlier one that is itself blocked.

Linux lets readers pass a waiting writer at once, which can starve it. Never letting them pass
would hang programs that work there, such as a reader that waits for another reader to finish.
"""


@dataclass(slots=True, eq=False)
class Wait:
    session: Session
    inode: int
    flock: bool
    number: int
    overtake_at: float
    place: int = 0


class LockWaits:
    def __init__(
        self, clock: Clock, servers: MetaServers, tasks: Tasks, timeout_seconds: float
    ) -> None:
        self._now = clock.monotonic
        self._servers = servers
        self._tasks = tasks
        self._timeout_seconds = timeout_seconds
        self._last_number = 0
        self._watched: dict[Wait, asyncio.Future[OSError | None]] = {}
        self._watches: dict[Session, asyncio.Task[None]] = {}

    def begin(self, session: Session, inode: int, flock: bool) -> Wait:
        if len(self._watched) >= MAX_WAITS:
            raise failure(errno.ENOLCK, f"a client waits for at most {MAX_WAITS} locks")
        self._last_number += 1
        return Wait(session, inode, flock, self._last_number, self._now() + DEFER_SECONDS)

    def overtakes(self, wait: Wait) -> bool:
        return self._now() >= wait.overtake_at

    async def until_ready(self, wait: Wait, interrupt: asyncio.Future[None] | None) -> None:
        """Returns when it is worth asking for the lock again."""
        ready = self._watched[wait] = asyncio.get_running_loop().create_future()
        if outdated := self._watches.get(wait.session):
            outdated.cancel()
        watch = self._watches[wait.session] = self._tasks.spawn(self._watch(wait.session))
        watch.add_done_callback(lambda _: self._ended(wait.session, watch))
        try:
            either: list[asyncio.Future[OSError | None] | asyncio.Future[None]] = [ready]
            either += [interrupt] if interrupt else []
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._watched[wait]
        if not ready.done():
            raise failure(errno.EINTR)
        if error := ready.result():
            raise os_error(error)

    async def _watch(self, session: Session) -> None:
        while waits := self._pending(session):
            if session.expired:
                self._fail(session, session_expired())
                return
            request = LockWatch(session=session.id)
            for number, wait in waits.items():
                overtake = self.overtakes(wait)
                request.waits.add(
                    inode=wait.inode, flock=wait.flock, wait=number, overtake=overtake
                )
            try:
                deadline = self._now() + self._timeout_seconds
                reply = await self._servers.call(WATCH_LOCKS, request, deadline)
            except RpcError as error:
                self._fail(session, os_error(error))
                return
            for number in reply.waits:
                if ready := self._watched.get(waits[number]):
                    settle(ready, None)

    def _ended(self, session: Session, watch: asyncio.Task[None]) -> None:
        if self._watches.get(session) is watch:
            del self._watches[session]
            self._fail(session, failure(errno.ENOTCONN, "the client is closed"))

    def _pending(self, session: Session) -> dict[int, Wait]:
        return {
            wait.number: wait
            for wait, ready in self._watched.items()
            if wait.session is session and not ready.done()
        }

    def _fail(self, session: Session, error: OSError) -> None:
        # As a result, not an exception: a waiter that is just leaving would never retrieve that.
        for wait in self._pending(session).values():
            self._watched[wait].set_result(error)
