"""`emberfs cp`."""

import errno
import stat
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.cluster_side import ClusterSide
from emberfs.cli.files.copier import Copier
from emberfs.cli.files.local_side import LocalSide
from emberfs.cli.files.paths import cluster_path, has_scheme, targets_of
from emberfs.cli.files.progress import Tally, showing
from emberfs.cli.files.session import TIMEOUT_SECONDS, Failures, run_connected
from emberfs.cli.files.side import Side, look_up
from emberfs.cli.files.transfer import Item
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.aio import Client

_IS_A_LINK = "this is a symbolic link; remove it, name its file, or write with `emberfs cat`"


def cp(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="ember:///path, or a local path.")
    ],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="The new name, or a directory to copy into.")
    ],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", "-R", help="Copy directories, and links as links.")
    ] = False,
    jobs: Annotated[
        int, typer.Option("--jobs", "-j", metavar="N", min=1, max=32, help="Transfers at once.")
    ] = 4,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Copy into, out of or within the cluster, keeping modes and modification times."""
    if not has_scheme(target) and not all(map(has_scheme, sources)):
        raise SetupError("both sides are local; write a path in the cluster as ember:///path")
    *source_paths, target_path = map(_path, [*sources, target])

    async def copy(fs: "Client", failures: Failures) -> None:
        sides: dict[bool, Side] = {True: ClusterSide(fs), False: LocalSide()}
        to = sides[has_scheme(target)]
        targets = await targets_of(to, source_paths, target_path)
        existing = await look_up(to, target_path, follow=False)
        items = []
        for typed, source, place in zip(sources, source_paths, targets, strict=True):
            side = sides[has_scheme(typed)]
            with failures.noted():
                found = await side.stat(source, follow=not recursive)
                if stat.S_ISDIR(found.st_mode) and not recursive:
                    raise OSError(errno.EISDIR, "this is a directory; pass -r to copy it", source)
                if not stat.S_ISDIR(found.st_mode) and place.endswith("/"):
                    raise OSError(errno.ENOENT, "there is no such directory; make it first", place)
                taken = existing if place == target_path else None
                if taken and stat.S_ISLNK(taken.st_mode) and not stat.S_ISDIR(found.st_mode):
                    # The rename would replace the link itself, and /dev/stdout is one.
                    raise OSError(errno.EEXIST, _IS_A_LINK, place)
                items.append(Item(side, source, found, place, contents_only=taken is not None))
        tally = Tally()
        with showing(tally):
            await Copier(to, jobs, tally, failures).copy(items)

    run_connected(cluster, token, timeout, copy)


def _path(typed: str) -> str:
    if not typed:
        raise SetupError("a path is empty; name a file or a directory")
    return cluster_path(typed) if has_scheme(typed) else typed
