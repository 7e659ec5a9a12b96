"""`emberfs du`."""

import os
import posixpath
import stat
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.cluster_side import ClusterSide
from emberfs.cli.files.paths import OptionalPathsArgument, cluster_path
from emberfs.cli.files.session import TIMEOUT_SECONDS, Failures, run_connected
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, show_name, show_size
from emberfs.runtime.tasks import all_of

if TYPE_CHECKING:
    from emberfs.aio import Client

DIRECTORIES_AT_ONCE = 16


def du(
    paths: OptionalPathsArgument = None,
    exact: Annotated[bool, typer.Option("--bytes", "-b", help="Print plain numbers.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Add up the lengths of the files under each path. Replicas are not counted."""
    roots = [cluster_path(each) for each in paths or ["/"]]

    async def measure(fs: "Client", failures: Failures) -> None:
        for root in roots:
            with failures.noted():
                usage = _Usage(ClusterSide(fs), failures)
                await usage.add_tree(root)
                if exact:
                    print(usage.size_bytes, usage.files, show_name(root), sep="\t")
                else:
                    files = counted(usage.files, "file")
                    print(show_size(usage.size_bytes), files, show_name(root), sep="\t")

    run_connected(cluster, token, timeout, measure)


class _Usage:
    def __init__(self, side: ClusterSide, failures: Failures) -> None:
        self.size_bytes = 0
        self.files = 0
        self._side = side
        self._failures = failures
        self._linked: set[int] = set()
        self._unlisted: list[str] = []

    async def add_tree(self, root: str) -> None:
        self._add(root, await self._side.stat(root, follow=False))
        while directories := self._unlisted[-DIRECTORIES_AT_ONCE:]:
            del self._unlisted[-DIRECTORIES_AT_ONCE:]
            await all_of(*map(self._add_entries, directories))

    async def _add_entries(self, directory: str) -> None:
        with self._failures.noted(), suppress(FileNotFoundError):
            for name, found in await self._side.entries(directory):
                self._add(posixpath.join(directory, name), found)

    def _add(self, path: str, found: os.stat_result) -> None:
        if stat.S_ISDIR(found.st_mode):
            self._unlisted.append(path)
        elif stat.S_ISREG(found.st_mode) and found.st_ino not in self._linked:
            if found.st_nlink > 1:
                self._linked.add(found.st_ino)
            self.size_bytes += found.st_size
            self.files += 1
