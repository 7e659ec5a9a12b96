"""`emberfs stat`."""

import json
import stat as modes
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.paths import PathsArgument
from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import print_columns, show_name, show_time

if TYPE_CHECKING:
    from emberfs.aio import Client

_TYPES = {
    modes.S_IFREG: "file",
    modes.S_IFDIR: "directory",
    modes.S_IFLNK: "symlink",
    modes.S_IFIFO: "pipe",
    modes.S_IFSOCK: "socket",
    modes.S_IFCHR: "character-device",
    modes.S_IFBLK: "block-device",
}


def stat(
    paths: PathsArgument,
    follow: Annotated[
        bool, typer.Option("--dereference", "-L", help="Follow a symbolic link.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a path.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Show the attributes of files."""

    async def show(fs: "Client", path: str) -> None:
        found = await (fs.stat(path) if follow else fs.lstat(path))
        fields = {
            "path": path,
            "type": _TYPES[modes.S_IFMT(found.st_mode)],
            "size": found.st_size,
            "mode": f"{modes.S_IMODE(found.st_mode):04o}",
            "uid": found.st_uid,
            "gid": found.st_gid,
            "links": found.st_nlink,
            "inode": found.st_ino,
        }
        if modes.S_ISLNK(found.st_mode):
            fields["target"] = await fs.readlink(path)
        times = {"mtime": found.st_mtime_ns, "ctime": found.st_ctime_ns}
        if as_json:
            print(json.dumps(fields | {f"{name}_ns": value for name, value in times.items()}))
        else:
            fields |= {name: show_time(value) for name, value in times.items()}
            print_columns([[f"{name}:", show_name(str(value))] for name, value in fields.items()])

    run_on_each(cluster, token, timeout, paths, show)
