"""`emberfs mkdir`."""

from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.paths import PathsArgument
from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

if TYPE_CHECKING:
    from emberfs.aio import Client


def mkdir(
    paths: PathsArgument,
    parents: Annotated[
        bool, typer.Option("--parents", "-p", help="Make missing parents; accept what exists.")
    ] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Make directories."""

    async def make(fs: "Client", path: str) -> None:
        await (fs.makedirs(path, exist_ok=True) if parents else fs.mkdir(path))

    run_on_each(cluster, token, timeout, paths, make)
