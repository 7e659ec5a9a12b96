"""`emberfs dump`."""

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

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
from emberfs.cli.local.plan import resume_engine
from emberfs.cli.services.engine import choose_engine
from emberfs.cli.text import show_name
from emberfs.errors import SetupError


def dump(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write the dump.")],
    path: LocalArgument = None,
    engine: EngineOption = None,
    manager_dir: ManagerDirOption = None,
    meta_dir: MetaDirOption = None,
    move: Annotated[
        bool, typer.Option("--move", help="Retire a stopped cluster's stores, to change engines.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a dump, once the new one is verified.")
    ] = False,
) -> None:
    """Back up the metadata as of one moment, while the cluster runs or not.

    A dump holds names, attributes, chains and users, and none of the files' data.
    """
    if str(file) == "-":
        raise SetupError("a dump is read back, so it cannot go to standard output; name a file")

    from emberfs.admin.backup import dumping

    async def run(place: Place) -> None:
        place.require_stores()
        async with place.open() as stores:
            if move and not path:
                await dumping.require_no_manager(stores)
            summary = await dumping.dump(stores, file, move=move, overwrite=overwrite)
        print(f"Wrote and verified {show_name(file)}: {describe(summary)}.")

    with ExitStack() as held:
        if path:
            directory = local_cluster(path, manager_dir, meta_dir)
            if move:
                keep_stopped(directory, held)
            wanted = choose_engine(engine) if engine else None
            used = resume_engine(directory.require_plan(), directory.engine_url(), wanted)
            if used.networked:
                directory.require_original()
            asyncio.run(run(Place.of_directory(directory, used)))
        else:
            asyncio.run(run(Place.of_flags(engine, manager_dir, meta_dir)))
    if move:
        print("Its stores are retired. It can start again once `emberfs load` has loaded the dump.")
