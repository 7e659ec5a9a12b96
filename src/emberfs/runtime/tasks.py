"""Small asyncio building blocks whose order of events is deterministic."""

import asyncio
from collections.abc import Coroutine
from random import Random
from typing import Any, TypeVar

from emberfs.errors import RpcError

T = TypeVar("T")


class Tasks:
    """Background tasks with one owner. A task's exception goes to the loop's handler."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    async def see_through(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work`, which runs to its end even if the caller is cancelled."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def run() -> None:
            try:
                settle(outcome, await work)
            except RpcError as error:
                settle(outcome, error)

        self.spawn(run()).add_done_callback(lambda _: outcome.cancel())
        return await outcome

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler(
                {"message": "a background task failed", "exception": error}
            )

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


class Signal:
    """Wakes whoever is waiting now; it has no memory."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[bool], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            settle(waiter, True)

    async def wait(self, timeout_seconds: float | None = None) -> bool:
        """False if the time ran out first."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = None
        timer = None
        if timeout_seconds is not None:
            timer = loop.call_later(timeout_seconds, settle, waiter, False)
        try:
            return await waiter
        finally:
            del self._waiters[waiter]
            if timer:
                timer.cancel()


class Backoff:
    """Growing, jittered pauses between the attempts of one operation."""

    def __init__(self, random: Random, first_seconds: float = 0.005, most_seconds: float = 0.25):
        self._random = random
        self._seconds = first_seconds
        self._most_seconds = most_seconds

    def next_seconds(self) -> float:
        seconds = self._seconds * self._random.uniform(0.5, 1.0)
        self._seconds = min(self._seconds * 2, self._most_seconds)
        return seconds

    async def pause(self) -> None:
        await asyncio.sleep(self.next_seconds())


def settle(future: asyncio.Future[T], outcome: T | BaseException) -> None:
    """Completes a future, unless its waiter has given up."""
    if future.done():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


async def all_of(*work: Coroutine[Any, Any, T]) -> list[T]:
    """Runs all at once. If one fails, the others have ended too by the time it raises."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except (Exception, asyncio.CancelledError):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
