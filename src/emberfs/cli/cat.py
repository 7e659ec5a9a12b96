"""`emberfs cat`."""

import asyncio
import threading
from concurrent.futures import Future
from io import FileIO
from typing import TYPE_CHECKING

from emberfs.cli.files.local_side import write_all
from emberfs.cli.files.paths import PathsArgument
from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.files.transfer import PIECE_BYTES
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

if TYPE_CHECKING:
    from emberfs.aio import Client


def cat(
    paths: PathsArgument,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Write files to standard output."""
    buffer = memoryview(bytearray(PIECE_BYTES))

    async def write_out(fs: "Client", path: str) -> None:
        async with await fs.open(path, "rb") as file:
            while length := await file.readinto(buffer):
                await _write(buffer[:length])

    run_on_each(cluster, token, timeout, paths, write_out)


async def _write(data: memoryview) -> None:
    # In a thread, so that the session is renewed however long a pager keeps the pipe full; and in
    # a daemon, so that Ctrl-C need not wait for that pager.
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def write() -> None:
        try:
            write_all(FileIO(1, "w", closefd=False), data)
            done.set_result(None)
        except OSError as error:
            done.set_exception(error)

    threading.Thread(target=write, daemon=True).start()
    await asyncio.wrap_future(done)
