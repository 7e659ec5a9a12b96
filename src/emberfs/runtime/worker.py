"""A thread for blocking calls, at a fraction of an executor's cost for each."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from emberfs.runtime.tasks import settle

_Job = tuple[asyncio.Future[None], Callable[..., None], tuple[Any, ...]]


class Workers:
    """With one thread, calls run in their order. Callers bound how many are queued."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, function: Callable[..., None], *arguments: Any) -> asyncio.Future[None]:
        """A call that is cancelled before its turn is left out."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._jobs.put((done, function, arguments))
        return done

    def _serve(self) -> None:
        while _carry_out(self._jobs.get()):
            pass

    def close(self) -> None:
        """Waits for the calls that are under way."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()


def _carry_out(job: _Job | None) -> bool:
    """A function of its own, so that an idle thread holds on to no buffer."""
    if job is None:
        return False
    done, function, arguments = job
    if not done.cancelled():
        outcome = None
        try:
            function(*arguments)
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # The loop has closed.
            done.get_loop().call_soon_threadsafe(settle, done, outcome)
    return True
