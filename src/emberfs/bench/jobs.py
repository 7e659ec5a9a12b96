"""Time work in parallel processes, which share no interpreter lock."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

# Entering prepares job number i, off the clock. Calling the result does the work, and counts it.
Job = Callable[[int], AbstractContextManager[Callable[[], int]]]


class _Span(NamedTuple):
    done: int
    start: float
    end: float


def run_jobs(job: Job, jobs: int) -> tuple[int, float]:
    """The total count, and the seconds from the first job's start to the last one's end."""
    if jobs == 1:
        with job(0) as work:
            spans = [_timed(work)]
    else:
        spans = _in_processes(job, jobs)
    seconds = max(span.end for span in spans) - min(span.start for span in spans)
    return sum(span.done for span in spans), seconds


def _timed(work: Callable[[], int]) -> _Span:
    start = time.monotonic()  # One clock for all processes, on Linux.
    count = work()
    return _Span(count, start, time.monotonic())


def _in_processes(job: Job, jobs: int) -> list[_Span]:
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    with ExitStack() as stack:
        for number in range(jobs):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_child, args=(job, number, theirs, pipes))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        # All prepare before any starts, and all end before any closes its files or exits.
        _gather(pipes)
        _release(pipes)
        spans = _gather(pipes)
        _release(pipes)
        _gather(pipes)
    return spans


def _release(pipes: Sequence[Connection]) -> None:
    for pipe in pipes:
        pipe.send(None)


def _gather(pipes: Sequence[Connection]) -> list[Any]:
    """One message from each job, or the first failure as soon as there is one."""
    messages: dict[Connection, Any] = {}
    while waiting := [pipe for pipe in pipes if pipe not in messages]:
        ready = wait(waiting)
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                messages[pipe] = pipe.recv()
            except EOFError:
                raise ChildProcessError("a job was killed; run fewer jobs") from None
            if isinstance(messages[pipe], Exception):
                raise messages[pipe]
    return list(messages.values())


def _child(job: Job, number: int, pipe: Connection, inherited: Sequence[Connection]) -> None:
    # The parent alone answers an interrupt. If it dies, the pipe must read as closed here.
    for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interrupt, signal.SIG_IGN)
    for other in inherited:
        other.close()
    try:
        with job(number) as work:
            pipe.send(None)
            pipe.recv()
            pipe.send(_timed(work))
            pipe.recv()
        pipe.send(None)
    except Exception as error:
        with suppress(ConnectionError):
            pipe.send(error)
