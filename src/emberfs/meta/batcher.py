"""Runs a server's mutations in shared transactions, one at a time, so that they never race."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from emberfs.errors import RpcError
from emberfs.kv.interface import Store, Transaction
from emberfs.meta.tree import Tree
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Clock
from emberfs.runtime.tasks import Tasks, settle

T = TypeVar("T")

MAX_WAITING = 65536


@dataclass(slots=True)
class _Job:
    step: Callable[[Tree], Awaitable[Any]]
    done: asyncio.Future[Any]


class Batcher:
    def __init__(self, clock: Clock, store: Store) -> None:
        self._clock = clock
        self._store = store
        self._waiting: deque[_Job] = deque()
        self._tasks = Tasks()
        self._draining = False

    async def submit(self, step: Callable[[Tree], Awaitable[T]]) -> T:
        """`step` is part of a transaction's body, and should stop when the tree is full."""
        if len(self._waiting) >= MAX_WAITING:
            raise RpcError(Code.UNAVAILABLE, f"{MAX_WAITING} calls already wait for the metadata")
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Job(step, done))
        if not self._draining:
            self._draining = True
            self._tasks.spawn(self._drain())
        return await done

    async def close(self) -> None:
        await self._tasks.close()
        self._draining = False
        self._fail(len(self._waiting), RpcError(Code.UNAVAILABLE, "the meta server is stopping"))

    async def _drain(self) -> None:
        suspects = 0
        while self._waiting:
            tried = await self._commit(1 if suspects else MAX_WAITING)
            suspects = tried or max(suspects - 1, 0)
        self._draining = False

    async def _commit(self, most_jobs: int) -> int:
        """If one of several jobs broke the transaction, returns how many must be run singly."""
        tried = 1

        async def body(transaction: Transaction) -> list[Any]:
            nonlocal tried
            tree = Tree(transaction, self._clock.wall_ns(), clock=self._clock)
            outcomes: list[Any] = []
            while len(outcomes) < min(most_jobs, len(self._waiting)) and not tree.full:
                job = self._waiting[len(outcomes)]
                tried = len(outcomes) + 1
                tree.work += 1
                outcomes.append(None if job.done.done() else await job.step(tree))
            tree.flush()
            return outcomes

        try:
            for outcome in await self._store.transact(body):
                settle(self._waiting.popleft().done, outcome)
        except RpcError as error:
            self._fail(tried, error)
        except Exception as error:
            if tried > 1:
                return tried
            self._fail(1, error)
        return 0

    def _fail(self, jobs: int, error: Exception) -> None:
        for _ in range(jobs):
            settle(self._waiting.popleft().done, error)
