"""Paths as they are typed."""

import errno
import posixpath
import stat
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer

from emberfs.address import SCHEME
from emberfs.cli.files.side import Side, look_up
from emberfs.errors import SetupError

_HELP = "/path or ember:///path."
PathsArgument = Annotated[list[str], typer.Argument(metavar="PATH...", help=_HELP)]
OptionalPathsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH...]", help=f"{_HELP} Default: /.")
]


def has_scheme(typed: str) -> bool:
    return typed[: len(SCHEME)].lower() == SCHEME


def cluster_path(typed: str) -> str:
    """Nothing is decoded or tidied: "%20" is three characters, and ".." may follow a link."""
    path = typed[len(SCHEME) :] if has_scheme(typed) else typed
    if not path.startswith("/"):
        # Also catches an unset shell variable, which must never come to mean the root.
        raise SetupError(
            f"{typed!r} is not a path in the cluster; write ember:///path, with three slashes, "
            "and choose the cluster with --cluster"
        )
    return path


async def targets_of(side: Side, sources: Sequence[str], target: str) -> list[str]:
    """The new name of each source: `target`, or a name in it if that is a directory."""
    found = await look_up(side, target, follow=True)
    if not (found and stat.S_ISDIR(found.st_mode)):
        if len(sources) > 1:
            raise OSError(errno.ENOTDIR, "several sources need a directory; make it first", target)
        return [target]
    targets = [_inside(target, source) for source in sources]
    for repeated, times in Counter(targets).most_common(1):
        if times > 1:
            cause = "two sources would get this name; take them one at a time"
            raise OSError(errno.EEXIST, cause, repeated)
    return targets


def _inside(directory: str, source: str) -> str:
    name = posixpath.basename(source.rstrip("/"))
    # The root, like `dir/.`, has no name to bring along and stands for its contents.
    return directory if name in ("", ".", "..") else posixpath.join(directory, name)
