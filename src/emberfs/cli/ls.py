"""`emberfs ls`."""

import asyncio
import os
import posixpath
import stat
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.cluster_side import ClusterSide
from emberfs.cli.files.paths import OptionalPathsArgument
from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import print_columns, show_name, show_time

if TYPE_CHECKING:
    from emberfs.aio import Client


def ls(
    paths: OptionalPathsArgument = None,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Show mode, links, owner, group, size and time.")
    ] = False,
    hidden: Annotated[
        bool, typer.Option("--all", "-a", help="Include names that start with a dot.")
    ] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """List directories."""
    paths = paths or ["/"]

    async def list_one(fs: "Client", path: str) -> None:
        found = await fs.lstat(path)
        leads_to_directory = stat.S_ISLNK(found.st_mode) and not long and await fs.isdir(path)
        if stat.S_ISDIR(found.st_mode) or leads_to_directory:
            directory = path
            entries = await ClusterSide(fs).entries(path)
            entries = [entry for entry in entries if hidden or not entry[0].startswith(".")]
            if len(paths) > 1:
                print(f"{show_name(path)}:")
        else:
            directory, entries = "", [(path, found)]
        if not long:
            print_columns([[show_name(name)] for name, _ in entries])
            return
        links = [name for name, each in entries if stat.S_ISLNK(each.st_mode)]
        reading = (fs.readlink(posixpath.join(directory, name)) for name in links)
        targets = dict(zip(links, await asyncio.gather(*reading), strict=True))
        rows = [_row(name, each, targets.get(name)) for name, each in entries]
        print_columns(rows, right={1, 2, 3, 4})

    run_on_each(cluster, token, timeout, paths, list_one)


def _row(name: str, found: os.stat_result, target: str | None) -> list[str]:
    return [
        stat.filemode(found.st_mode),
        *map(str, (found.st_nlink, found.st_uid, found.st_gid, found.st_size)),
        show_time(found.st_mtime_ns),
        show_name(name) + (f" -> {show_name(target)}" if target else ""),
    ]
