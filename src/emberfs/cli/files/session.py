"""Runs a file command against the cluster."""

import asyncio
import errno
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from emberfs.cli.failures import report
from emberfs.cli.files.paths import cluster_path
from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.aio import Client

TIMEOUT_SECONDS = 60.0
# The next path would fare no better.
_FATAL = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ETIMEDOUT, errno.ENOTCONN, errno.EPIPE}


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FATAL


class Failures:
    """Lets a command go on after one of its paths has failed."""

    def __init__(self) -> None:
        self.count = 0

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SetupError) as error:
            if is_fatal(error):
                raise
            self.count += 1
            report(error)


def run_connected(
    url: str | None,
    token: str | None,
    timeout_seconds: float,
    work: Callable[["Client", Failures], Awaitable[None]],
) -> None:
    import uvloop

    from emberfs import aio

    failures = Failures()

    async def connected() -> None:
        # A job scheduler's SIGTERM lets the command clean up, as Ctrl-C does.
        if task := asyncio.current_task():
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with await aio.connect(url, token=token, timeout=timeout_seconds) as fs:
            await work(fs, failures)

    try:
        uvloop.run(connected())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    if failures.count:
        raise typer.Exit(1)


def run_on_each(
    url: str | None,
    token: str | None,
    timeout_seconds: float,
    typed: Sequence[str],
    work: Callable[["Client", str], Awaitable[None]],
) -> None:
    paths = [cluster_path(each) for each in typed]

    async def on_each(fs: "Client", failures: Failures) -> None:
        for path in paths:
            with failures.noted():
                await work(fs, path)

    run_connected(url, token, timeout_seconds, on_each)
