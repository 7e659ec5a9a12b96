"""The locks that a client holds. Use them through Handle.

Meta keeps a lock for as long as the session lives, so a request that was sent is never just given
up. It is repeated until its outcome is known, and a grant that nobody wants any more is taken back.
"""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from emberfs.chunk import LOCK_END
from emberfs.client.batcher import Batcher
from emberfs.client.failures import failure, os_error, session_expired
from emberfs.client.lock_waits import LockWaits, Wait
from emberfs.client.session import Session
from emberfs.proto.meta_pb2 import Caller, Location, Lock, LockOutcome, Operation, Result, SetLock
from emberfs.runtime.tasks import Tasks

if TYPE_CHECKING:
    from emberfs.client.open_inode import OpenInode

T = TypeVar("T")

_RETRY_SECONDS = 0.25
_RESUME_SECONDS = 1.0
"""An owner that asks again so soon after a signal keeps its place, or a timer could starve it."""
_NO_ANSWER = (errno.ETIMEDOUT, errno.EIO, errno.ENOSPC)
"""The cluster's troubles, as opposed to meta's verdict on a request."""
_Owner = tuple[bool, int]
"""Whether its flock is meant, and its number."""


class LockRefusedError(BlockingIOError):
    """A lock was not free, and the caller would not wait."""

    obstacle: Lock


@dataclass(slots=True, eq=False)
class _Holding:
    """One owner's flock, or its ranges, on one file."""

    shared: "OpenInode"
    owner: _Owner
    caller: Caller
    through: object
    """The handle that last locked, whose close releases it."""
    holds: bool = False
    users: int = 0
    interrupted: Wait | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from a request's start until it is settled, so that an owner's requests keep order."""


@dataclass(slots=True)
class _File:
    holdings: dict[_Owner, _Holding] = field(default_factory=dict)
    unlocking: dict[asyncio.Task[OSError | None], None] = field(default_factory=dict)


class Locks:
    def __init__(
        self, batcher: Batcher, tasks: Tasks, waits: LockWaits, timeout_seconds: float
    ) -> None:
        self._batcher = batcher
        self._tasks = tasks
        self._waits = waits
        self._timeout_seconds = timeout_seconds
        self._files: dict[tuple[Session, int], _File] = {}
        self._last_owner = 1 << 63  # Clear of the small numbers that callers choose.

    def __bool__(self) -> bool:
        """Whether any lock is held, or on its way."""
        return bool(self._files)

    def new_owner(self) -> int:
        self._last_owner += 1
        return self._last_owner

    def held_through(self, shared: "OpenInode", handle: object) -> list[Lock]:
        """What must be unlocked, over the whole file, for `handle` to have nothing."""
        file = self._files.get((shared.session, shared.id))
        return [
            Lock(flock=flock, owner=owner)
            for (flock, owner), holding in (file.holdings.items() if file else ())
            if holding.through is handle
        ]

    async def acquire(
        self,
        shared: "OpenInode",
        caller: Caller,
        handle: object,
        lock: Lock,
        *,
        wait: bool,
        interrupt: asyncio.Future[None] | None,
        accept: Callable[[], Awaitable[None]],
    ) -> None:
        queued = self._waits.begin(shared.session, shared.id, lock.flock) if wait else None
        holding = self._enter(shared, caller, handle, lock)
        if queued and (earlier := holding.interrupted):
            queued.place, queued.overtake_at = earlier.place, earlier.overtake_at
            holding.interrupted = None
        try:
            while not (outcome := await self._ask(holding, handle, lock, queued, accept)).granted:
                if not queued:
                    refusal = LockRefusedError(errno.EAGAIN, "another owner has locked the file")
                    refusal.obstacle = outcome.obstacle
                    raise refusal
                queued.place = outcome.place
                if outcome.holds:
                    queued.overtake_at = 0.0
                await self._waits.until_ready(queued, interrupt)
        except BaseException as error:
            if queued and not self._batcher.closed:
                holding.users += 1
                withdrawing = self._tasks.spawn(self._withdraw(holding, queued))
                if isinstance(error, InterruptedError):
                    holding.interrupted = queued
                    await self.finished(withdrawing)
            raise
        finally:
            self._leave(holding)

    def release(self, shared: "OpenInode", lock: Lock) -> asyncio.Task[OSError | None] | None:
        """Begins to sync and unlock, for `finished`. None if the owner has nothing there."""
        file = self._files.get((shared.session, shared.id))
        holding = file.holdings.get((lock.flock, lock.owner)) if file else None
        if not (file and holding):
            return None
        holding.users += 1
        task = self._tasks.spawn(self._unlock(holding, lock))
        file.unlocking[task] = None
        task.add_done_callback(file.unlocking.pop)
        return task

    async def finished(self, work: asyncio.Task[T | OSError]) -> T:
        """Stops waiting after the client's timeout. The work goes on, also if this is cancelled."""
        await asyncio.wait([work], timeout=self._timeout_seconds)
        if not work.done():
            raise failure(errno.ETIMEDOUT, "the cluster did not answer; see `emberfs status`")
        if work.cancelled():
            raise failure(errno.ENOTCONN, "the client is closed")
        if isinstance(outcome := work.result(), OSError):
            raise os_error(outcome)
        return outcome

    async def test(self, shared: "OpenInode", caller: Caller, lock: Lock) -> Lock | None:
        if file := self._files.get((shared.session, shared.id)):
            for unlocking in list(file.unlocking):
                with suppress(OSError):  # Its own caller is told.
                    await self.finished(unlocking)
        operation = Operation(at=Location(base=shared.id), test_lock=lock)
        outcome = (await self._batcher.submit(shared.session, caller, operation)).lock
        return None if outcome.granted else outcome.obstacle

    async def _ask(
        self,
        holding: _Holding,
        handle: object,
        lock: Lock,
        queued: Wait | None,
        accept: Callable[[], Awaitable[None]],
    ) -> LockOutcome:
        request = SetLock(lock=lock, overtake=bool(queued and self._waits.overtakes(queued)))
        request.lock.wait, request.lock.place = (queued.number, queued.place) if queued else (0, 0)
        asking = self._tasks.spawn(self._take_turn_and_ask(holding, request))
        try:
            outcome = await self.finished(asking)
            if outcome.granted:
                await accept()
                holding.through = handle
        except BaseException:
            if not self._batcher.closed:
                holding.users += 1
                self._tasks.spawn(self._take_back(holding, request.lock, asking))
            raise
        holding.turn.release()
        return outcome

    async def _take_turn_and_ask(
        self, holding: _Holding, request: SetLock
    ) -> LockOutcome | OSError:
        shared = holding.shared
        # A close returns before its unlock is done, and the next owner here must not meet that.
        if unlocking := self._files[shared.session, shared.id].unlocking:
            await asyncio.wait(list(unlocking))
        await holding.turn.acquire()
        try:
            if holding.holds and request.lock.mode == Lock.SHARED:
                await self._sync(shared)  # It may be letting readers in.
            return await self._set(holding, request)
        except OSError as error:
            return error

    async def _take_back(
        self, holding: _Holding, lock: Lock, asking: asyncio.Task[LockOutcome | OSError]
    ) -> None:
        outcome = await asking
        with suppress(OSError):  # The session has ended, and its locks go with it.
            if isinstance(outcome, LockOutcome) and outcome.granted:
                for undo in _undoing(lock, outcome):
                    await self._set(holding, SetLock(lock=undo))
            elif lock.wait:  # The request may have had its turn after the wait's withdrawal.
                await self._execute(holding, Operation(cancel_wait=lock))
        holding.turn.release()
        self._leave(holding)

    async def _withdraw(self, holding: _Holding, queued: Wait) -> None:
        operation = Operation(cancel_wait=Lock(flock=queued.flock, wait=queued.number))
        async with holding.turn:
            with suppress(OSError):  # The session has ended, and its waits go with it.
                await self._execute(holding, operation)
        asyncio.get_running_loop().call_later(_RESUME_SECONDS, self._forget, holding, queued)

    def _forget(self, holding: _Holding, queued: Wait) -> None:
        if holding.interrupted is queued:
            holding.interrupted = None
        self._leave(holding)

    async def _unlock(self, holding: _Holding, lock: Lock) -> OSError | None:
        try:
            async with holding.turn:
                if holding.holds:
                    await self._sync(holding.shared)
                    await self._set(holding, SetLock(lock=lock))
        except OSError as error:
            if holding.shared.session.expired:
                holding.holds = False
            return error
        finally:
            self._leave(holding)
        return None

    async def _set(self, holding: _Holding, request: SetLock) -> LockOutcome:
        result = await self._execute(holding, Operation(set_lock=request))
        holding.holds = result.lock.holds
        holding.shared.record.observe(result.inode)
        return result.lock

    async def _execute(self, holding: _Holding, operation: Operation) -> Result:
        session = holding.shared.session
        operation.at.base = holding.shared.id
        operation.request_id = session.begin_request()
        try:
            return await _insist(
                session, lambda: self._batcher.submit(session, holding.caller, operation)
            )
        finally:
            session.finish_request(operation.request_id)

    async def _sync(self, shared: "OpenInode") -> None:
        if not shared.pipeline.clean:
            await _insist(shared.session, shared.sync)
        await _insist(shared.session, shared.pipeline.revoke_failed)

    def _enter(self, shared: "OpenInode", caller: Caller, handle: object, lock: Lock) -> _Holding:
        holdings = self._files.setdefault((shared.session, shared.id), _File()).holdings
        owner = lock.flock, lock.owner
        holding = holdings.get(owner)
        if holding is None:
            holding = holdings[owner] = _Holding(shared, owner, caller, handle)
        holding.shared, holding.caller = shared, caller
        holding.users += 1
        return holding

    def _leave(self, holding: _Holding) -> None:
        holding.users -= 1
        if not (holding.users or holding.holds):
            key = holding.shared.session, holding.shared.id
            del self._files[key].holdings[holding.owner]
            if not self._files[key].holdings:
                del self._files[key]


async def _insist(session: Session, call: Callable[[], Awaitable[T]]) -> T:
    while not session.expired:
        try:
            return await call()
        except OSError as error:
            if error.errno not in _NO_ANSWER:
                raise
            await asyncio.sleep(_RETRY_SECONDS)
    raise session_expired()


def _undoing(lock: Lock, outcome: LockOutcome) -> list[Lock]:
    """Weakens the range to what its owner had. What it weakened itself may be taken by now."""
    steps = []
    start = 0 if lock.flock else lock.start
    for before in outcome.replaced:
        steps.append((Lock.UNLOCKED, start, before.start))
        if before.mode == Lock.SHARED != lock.mode:
            steps.append((Lock.SHARED, before.start, before.end))
        start = before.end
    steps.append((Lock.UNLOCKED, start, LOCK_END if lock.flock else lock.end or LOCK_END))
    return [
        Lock(mode=mode, flock=lock.flock, owner=lock.owner, pid=lock.pid, start=start, end=end)
        for mode, start, end in steps
        if start < end
    ]
