"""Where tasks run: in forked processes, or on Ray. A task is called as task(fs, argument)."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from emberfs import Client

A = TypeVar("A")
T = TypeVar("T")
Submit = Callable[[Callable[[Client, Any], Any], Any], "Future[tuple[Any, int]]"]

MAX_WORKERS = 4096

_inherited: Client


class Workers:
    def __init__(self, count: int, submit: Submit) -> None:
        self.count = count
        self.peak_memory_bytes = 0
        self._submit = submit

    def map(self, task: Callable[[Client, A], T], arguments: Iterable[A]) -> list[T]:
        """The results, in order. No task is still running when this returns or raises."""
        results: dict[int, T] = {}
        running: dict[Future[tuple[Any, int]], int] = {}

        def collect() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)], memory_bytes = future.result()
                self.peak_memory_bytes = max(self.peak_memory_bytes, memory_bytes)

        try:
            for number, argument in enumerate(arguments):
                if len(running) == self.count:
                    collect()
                running[self._submit(task, argument)] = number
            while running:
                collect()
        finally:
            wait(running)
        return [results[number] for number in range(len(results))]


@contextmanager
def start_workers(fs: Client, count: int | None, ray: bool) -> Iterator[Workers]:
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_WORKERS):
        raise ValueError(f"{count!r} workers cannot be used; give 1 to {MAX_WORKERS:,}")
    with _on_ray(fs, count) if ray else _in_processes(fs, count) as workers:
        yield workers


@contextmanager
def _in_processes(fs: Client, count: int | None) -> Iterator[Workers]:
    count = count or len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _adopt, (fs,)) as pool:
        try:
            yield Workers(count, lambda task, argument: pool.submit(_run_here, task, argument))
        except BrokenProcessPool:
            raise ChildProcessError(
                "a worker was killed, perhaps for lack of memory; lower workers or memory_bytes"
            ) from None


def _adopt(fs: Client) -> None:
    global _inherited
    _inherited = fs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers it, and cleans up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's worker would wait for its next task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_here(task: Callable[[Client, A], T], argument: A) -> tuple[T, int]:
    return task(_inherited, argument), _peak_memory_bytes()


@contextmanager
def _on_ray(fs: Client, count: int | None) -> Iterator[Workers]:
    try:
        import ray
    except ModuleNotFoundError:
        raise ModuleNotFoundError("ray=True needs Ray; run `pip install ray`", name="ray") from None
    if not ray.is_initialized():
        raise RuntimeError("this process is not connected to Ray; call ray.init() first")
    remote = ray.remote(_run_on_ray)
    count = count or max(int(ray.cluster_resources().get("CPU", 1)), 1)
    try:
        yield Workers(count, lambda task, argument: remote.remote(fs, task, argument).future())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _run_on_ray(fs: Client, task: Callable[[Client, A], T], argument: A) -> tuple[T, int]:
    with fs:  # This task's own copy, and session.
        return task(fs, argument), _peak_memory_bytes()


def _peak_memory_bytes() -> int:
    """Not from getrusage, which counts the peak of the process that started this one."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"VmHWM:")[2].split()[0]) << 10
