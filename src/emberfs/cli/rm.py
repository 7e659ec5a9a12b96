"""`emberfs rm`."""

import errno
import posixpath
import stat
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.paths import PathsArgument
from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

if TYPE_CHECKING:
    from emberfs.aio import Client


def rm(
    paths: PathsArgument,
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Remove directories and all in them.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore what is absent.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Remove files, or whole trees."""

    async def remove(fs: "Client", path: str) -> None:
        bare = path.rstrip("/")
        if posixpath.basename(bare) in ("", ".", ".."):
            raise OSError(errno.EINVAL, "/, . and .. are never removed; name what is to go", path)
        try:
            # Without the slash, which would lead through a link to a tree that was not named.
            if not stat.S_ISDIR((await fs.lstat(bare)).st_mode):
                await fs.remove(path)
            elif recursive:
                await fs.rmtree(bare)
            else:
                raise OSError(errno.EISDIR, "this is a directory; pass -r to remove it", path)
        except FileNotFoundError:
            if not force:
                raise

    run_on_each(cluster, token, timeout, paths, remove)
