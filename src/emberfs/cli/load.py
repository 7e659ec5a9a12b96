"""`emberfs load`."""

import asyncio
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from emberfs.cli.backup_place import (
    EngineOption,
    LocalArgument,
    ManagerDirOption,
    MetaDirOption,
    Place,
    describe,
    keep_stopped,
    local_cluster,
)
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.services.engine import EMBEDDED, choose_engine
from emberfs.cli.text import printable, show_name
from emberfs.errors import RpcError, SetupError

if TYPE_CHECKING:
    from emberfs.admin.backup.file import Summary


def load(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `emberfs dump` wrote.")],
    path: LocalArgument = None,
    engine: EngineOption = None,
    manager_dir: ManagerDirOption = None,
    meta_dir: MetaDirOption = None,
    check: Annotated[bool, typer.Option("--check", help="Only verify FILE.")] = False,
    abandon: Annotated[
        bool,
        typer.Option("--abandon", help="Leave DIR's present engine, though it was not retired."),
    ] = False,
) -> None:
    """Load a dump into empty stores, to restore a cluster or to change its engine.

    The cluster keeps its disks and its token, and all of its services must be stopped.
    """
    from emberfs.admin.backup.file import verify

    name = show_name(file)
    with ExitStack() as held:
        if not file.is_file() and file.exists():
            raise SetupError(f"{name} is not a regular file; name one that `emberfs dump` wrote")
        opened = held.enter_context(file.open("rb"))
        summary = verify(opened, name)
        if check:
            print(f"{name} is intact: {describe(summary)}.")
            return
        if path:
            directory = local_cluster(path, manager_dir, meta_dir)
            keep_stopped(directory, held)
            place = _local_target(directory, engine, summary, abandon)
            start = f"`emberfs up {printable(shlex.quote(str(directory.path)))}`"
        else:
            directory, place = None, Place.of_flags(engine, manager_dir, meta_dir)
            start = "its services"
        asyncio.run(_load(place, directory, opened, name, summary))
    print(f"Loaded and verified {describe(summary)}.")
    print(f"Start {start}, then see with `emberfs fsck` whether any file has changed since.")


def _local_target(
    directory: ClusterDirectory, url: str | None, summary: "Summary", abandon: bool
) -> Place:
    cluster_id = directory.require_plan().cluster_id
    if cluster_id not in ("", summary.header.cluster_id):
        raise SetupError(
            f"the dump is of cluster {summary.header.cluster_id}, but {directory.path} has the "
            f"disks of cluster {cluster_id}; name the directory that was dumped"
        )
    target = choose_engine(url or directory.engine_url() or EMBEDDED)
    if target.networked:
        directory.require_original()
    if not abandon:
        present = choose_engine(directory.engine_url() or EMBEDDED)
        if present.place != target.place:
            asyncio.run(_require_left(Place.of_directory(directory, present), summary))
    return Place.of_directory(directory, target)


async def _require_left(place: Place, summary: "Summary") -> None:
    from emberfs.admin.backup.loading import is_vacant

    try:
        async with place.open() as stores:
            if await is_vacant(stores, summary.header):
                return
        cause = "may hold changes that the dump lacks"
    except (RpcError, SetupError):
        cause = "cannot be reached"
    raise SetupError(
        f"the cluster's present engine, {place.engine.place}, {cause}; make the dump with "
        "`emberfs dump --move`, or pass --abandon to give up all that is newer than the dump"
    )


async def _load(
    place: Place, directory: ClusterDirectory | None, file: BinaryIO, name: str, summary: "Summary"
) -> None:
    from emberfs.admin.backup import loading

    def switch() -> None:
        if directory:
            directory.save_engine_url(place.engine.url)

    async with place.open() as stores:
        await loading.load(
            stores, file, name, summary, networked=place.engine.networked, before_opening=switch
        )
