"""What `dump` and `load` share: finding a cluster's two stores."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.local import locks
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.services.engine import EMBEDDED, VARIABLE, Engine, choose_engine
from emberfs.cli.text import counted, printable, show_time
from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.admin.backup.file import Summary
    from emberfs.admin.backup.stores import Stores

LocalArgument = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="The directory of an `up` cluster.")
]
EngineOption = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="URL",
        envvar=VARIABLE,
        help="fdb:///FILE, postgresql://... or embedded. Use the variable if it holds a password.",
    ),
]
ManagerDirOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The embedded --data-dir of `serve manager`.")
]
MetaDirOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The embedded --data-dir of `serve meta`.")
]


@dataclass(frozen=True, slots=True)
class Place:
    engine: Engine
    manager_dir: Path | None
    meta_dir: Path | None

    @classmethod
    def of_directory(cls, directory: ClusterDirectory, engine: Engine) -> "Place":
        return cls(engine, *(directory.data_dir(role, role) for role in ("manager", "meta")))

    @classmethod
    def of_flags(cls, url: str | None, manager_dir: Path | None, meta_dir: Path | None) -> "Place":
        engine = choose_engine(url or EMBEDDED)
        if [manager_dir, meta_dir].count(None) != (2 if engine.networked else 0):
            raise SetupError(
                "it is not clear where the metadata is; give an `up` cluster's DIR, or a "
                "database's --engine, or both --manager-dir and --meta-dir"
            )
        if manager_dir and meta_dir and manager_dir.resolve() == meta_dir.resolve():
            raise SetupError("the two stores cannot share a directory; give each its own")
        return cls(engine, manager_dir, meta_dir)

    def require_stores(self) -> None:
        """Opening an embedded store would make it."""
        for directory in () if self.engine.networked else (self.manager_dir, self.meta_dir):
            if directory and not (directory / "data.mdb").exists():
                raise SetupError(f"{directory} holds no store; name the one that the cluster uses")

    @asynccontextmanager
    async def open(self) -> AsyncIterator["Stores"]:
        from emberfs.admin.backup.stores import Stores

        async with AsyncExitStack() as opened:
            manager = self.engine.raw_opener("manager", self.manager_dir)()
            opened.push_async_callback(manager.close)
            meta = self.engine.raw_opener("meta", self.meta_dir)()
            opened.push_async_callback(meta.close)
            yield Stores(manager, meta)


def local_cluster(path: Path, manager_dir: Path | None, meta_dir: Path | None) -> ClusterDirectory:
    if manager_dir or meta_dir:
        raise SetupError("DIR says where its stores are; leave out --manager-dir and --meta-dir")
    directory = ClusterDirectory(path)
    if not directory.require_plan().started:
        raise SetupError(f"the cluster in {directory.path} has never started; name another")
    return directory


def keep_stopped(directory: ClusterDirectory, held: ExitStack) -> None:
    if held.enter_context(locks.lock_directory(directory.path, 0)) is None:
        raise SetupError(f"{directory.path} is in use; stop its cluster with `emberfs down`")


def describe(summary: "Summary") -> str:
    header = summary.header
    return (
        f"cluster {printable(header.cluster_id)} as of {show_time(header.created_ns)}, "
        f"with {counted(summary.inodes, 'inode')}"
    )
