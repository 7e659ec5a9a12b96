"""Client processes that stay connected, and all repeat one step for a while when told to."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from emberfs import Client
from emberfs.errors import SetupError

T = TypeVar("T")

# Does a little work, and says how many operations that was.
Step = Callable[[], int]
# A member's steps by their titles, given its client and its number.
Steps = Callable[[Client, int], Mapping[str, Step]]

_ANSWER_SECONDS = 90


class Crowd:
    def __init__(self, pipes: Sequence[Connection], pids: Sequence[int]) -> None:
        self.pids = pids
        self._pipes = pipes
        self.titles: list[str] = self._answers()[0]

    def run(
        self, title: str, seconds: float, margin_seconds: float, look: Callable[[], T]
    ) -> tuple[float, T, T]:
        """Operations a second, and what `look` saw at the start and at the end.

        They also work for a margin before and after, so that all are busy throughout.
        """
        start = time.monotonic() + margin_seconds
        end = start + seconds
        for pipe in self._pipes:
            pipe.send((title, start, end, end + margin_seconds))
        seen = []
        for moment in (start, end):
            time.sleep(max(0, moment - time.monotonic()))
            seen.append(look())
        if not (operations := sum(self._answers())):
            raise SetupError(f"no client got to work within {seconds:g} s; give more --seconds")
        return operations / seconds, seen[0], seen[1]

    def _answers(self) -> list[Any]:
        answers = []
        for pipe in self._pipes:
            if not pipe.poll(_ANSWER_SECONDS):
                raise TimeoutError(f"a client has been silent for {_ANSWER_SECONDS} s")
            try:
                answers.append(pipe.recv())
            except EOFError:
                raise ChildProcessError("a client has died; check the machine's memory") from None
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers


@contextmanager
def crowd(connect: Callable[[], Client], steps: Steps, size: int) -> Iterator[Crowd]:
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    pids = []
    with ExitStack() as stack:
        for number in range(size):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                arguments = (connect, steps, number, theirs, pipes)
                process = context.Process(target=_member, args=arguments)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pids.append(process.pid or 0)
        yield Crowd(pipes, pids)


def share_within(began: float, ended: float, start: float, end: float) -> float:
    """How much of a step counts towards the time from `start` to `end`."""
    return max(0, min(ended, end) - max(began, start)) / (ended - began)


def _member(
    connect: Callable[[], Client],
    steps: Steps,
    number: int,
    pipe: Connection,
    inherited: Sequence[Connection],
) -> None:
    # The parent alone answers an interrupt. If it dies, the pipe must read as closed here.
    for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interrupt, signal.SIG_IGN)
    for other in inherited:
        other.close()
    try:
        ours = steps(connect(), number)
        pipe.send(list(ours))
        while True:
            title, start, end, stop = pipe.recv()
            step, operations, now = ours[title], 0.0, time.monotonic()
            while now < stop:
                began, count, now = now, step(), time.monotonic()
                operations += count * share_within(began, now, start, end)
            pipe.send(operations)
    except Exception as error:
        with suppress(ConnectionError):
            pipe.send(error)
