"""`emberfs top`."""

import asyncio
import io
import json
import shutil
import signal
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, redirect_stdout, suppress
from typing import Annotated

import typer

from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption, finite
from emberfs.cli.watch import screen
from emberfs.cli.watch.figures import Document, figures
from emberfs.cli.watch.readings import ANSWER_SECONDS, Readings, read_all
from emberfs.cli.watch.view import print_figures
from emberfs.errors import RpcError
from emberfs.proto.manager_pb2 import Status
from emberfs.runtime import Runtime

_Documents = AsyncGenerator[Document]


def top(
    interval: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", min=0.1, max=3600, callback=finite, help="What each rate covers."
        ),
    ] = 2,
    once: Annotated[
        bool, typer.Option("--once", help="Print one interval, as without a terminal.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one interval as JSON.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 10,
) -> None:
    """Show throughput, latency, space and repair, live. Leave with q."""
    from emberfs.client.credentials import resolve

    addresses, token = resolve(cluster, token)

    async def run() -> None:
        async with aclosing(_watch(addresses, token, interval, timeout)) as documents:
            first = await anext(documents)
            if as_json:
                print(json.dumps(first, indent=2))
            elif once or not screen.is_interactive():
                print(_text(first, None), end="")
            else:
                await _show_live(first, documents)

    asyncio.run(run())


async def _watch(
    addresses: Sequence[str], token: str, interval_seconds: float, timeout_seconds: float
) -> _Documents:
    from emberfs.admin.cluster import Cluster

    runtime = Runtime()

    async def read(status: Status) -> Readings:
        running = (each.address for each in status.services if each.state != "down")
        return await read_all(runtime.network, token, running)

    async with Cluster(runtime, addresses, token, timeout_seconds) as cluster:
        before = await read(await cluster.look())
        while True:
            await asyncio.sleep(interval_seconds)
            stale = True
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    await cluster.look()
                stale = False
            except TimeoutError:
                pass
            except RpcError as error:
                if not error.transient:
                    raise
            after = await read(cluster.status)
            yield figures(cluster.status, before, after, stale=stale)
            before = after


async def _show_live(document: Document, later: _Documents) -> None:
    async def show() -> None:
        nonlocal document
        while True:
            draw()
            document = await anext(later)

    def draw() -> None:
        screen.draw(_text(document, shutil.get_terminal_size().lines))

    loop, showing = asyncio.get_running_loop(), asyncio.create_task(show())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, showing.cancel)
    loop.add_signal_handler(signal.SIGWINCH, draw)
    with screen.own_screen(showing.cancel), suppress(asyncio.CancelledError):
        try:
            await showing
        finally:
            loop.remove_signal_handler(signal.SIGWINCH)


def _text(document: Document, most_lines: int | None) -> str:
    with redirect_stdout(io.StringIO()) as text:
        print_figures(document, most_lines)
    return text.getvalue()
