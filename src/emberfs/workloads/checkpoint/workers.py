"""A few threads that keep blocking calls in flight."""

import queue
import threading
from collections.abc import Callable
from typing import Self


class Workers:
    """Not an executor: that takes no work once the main thread ends, and a save may outlast it.

    Leaving the block waits for the running jobs, which use the caller's memory.
    """

    def __init__(self, count: int) -> None:
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue(maxsize=1)
        self._failure: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._work, name="emberfs-checkpoint-io", daemon=True)
            for _ in range(count)
        ]

    def submit(self, job: Callable[[], object]) -> None:
        """Waits while all threads are busy and a job is queued. Raises an earlier job's failure."""
        self._check()
        self._jobs.put(job)

    def drain(self) -> None:
        self._jobs.join()
        self._check()

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._failure = self._failure or error
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        if error is None:
            self._check()

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                if not self._failure:
                    job()
            except BaseException as error:
                self._failure = self._failure or error
            del job  # It may hold a staging buffer.
            self._jobs.task_done()
