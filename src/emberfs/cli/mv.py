"""`emberfs mv`."""

import errno
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.cluster_side import ClusterSide
from emberfs.cli.files.paths import cluster_path, targets_of
from emberfs.cli.files.session import TIMEOUT_SECONDS, Failures, run_connected
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

if TYPE_CHECKING:
    from emberfs.aio import Client


def mv(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="In the cluster.")],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="The new name, or a directory to move into.")
    ],
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Rename files and directories, each atomically."""
    sources = [cluster_path(each) for each in sources]
    target = cluster_path(target)

    async def move(fs: "Client", failures: Failures) -> None:
        for source, to in zip(
            sources, await targets_of(ClusterSide(fs), sources, target), strict=True
        ):
            with failures.noted():
                await _refuse_link_over_its_file(fs, source, to)
                await fs.rename(source, to)

    run_connected(cluster, token, timeout, move)


async def _refuse_link_over_its_file(fs: "Client", source: str, to: str) -> None:
    try:
        link, named, replaced = await fs.lstat(source), await fs.stat(source), await fs.lstat(to)
    except OSError:
        return
    if link.st_ino != named.st_ino == replaced.st_ino:
        cause = "the link would replace the file that it names; choose another target"
        raise OSError(errno.EINVAL, cause, source)
