"""`emberfs up`."""

import shlex
from typing import Annotated, Any

import typer

from emberfs.cli import background
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.options import DEFAULT_PORT, MAX_REPLICAS, BackgroundOption, DirectoryArgument
from emberfs.cli.services.engine import VARIABLE, choose_engine
from emberfs.cli.text import counted, parse_size, printable


def _count(meaning: str, default: int, most: int, metavar: str = "N") -> Any:
    return typer.Option(metavar=metavar, min=1, max=most, help=f"{meaning} At first: {default}.")


def up(
    path: DirectoryArgument,
    storage: Annotated[int | None, _count("Storage services, a disk each.", 3, 64)] = None,
    replicas: Annotated[int | None, _count("Copies of each chunk.", 3, MAX_REPLICAS, "R")] = None,
    meta: Annotated[int | None, _count("Meta servers.", 1, 32)] = None,
    managers: Annotated[int | None, _count("Managers, of which one leads.", 1, 9)] = None,
    capacity: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Per disk, as 512MiB or 2G. At first: what there is."),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar=VARIABLE,
            help="fdb:///FILE or postgresql://... Use the variable if it holds a password. "
            "At first: embedded.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="P",
            min=0,
            max=65535,
            help=f"The first manager's port; 0 picks a free one. At first: {DEFAULT_PORT}.",
        ),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background; return once it is writable.")
    ] = False,
    in_background: BackgroundOption = False,
) -> None:
    """Run a local cluster, with all of its state under DIR.

    DIR is formatted on first use. Later, only the flags for TLS need to be given again. A
    higher --storage adds disks, which take their share of the data.
    """
    chosen = None if engine is None else choose_engine(engine)
    directory = ClusterDirectory(path)
    given = {
        "storage": storage,
        "replicas": replicas,
        "meta": meta,
        "managers": managers,
        "capacity": None if capacity is None else parse_size(capacity),
    }
    flags = {name: value for name, value in given.items() if value is not None}
    if detach:
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        arguments += [] if port is None else [f"--port={port}"]
        variables = {VARIABLE: chosen.url} if chosen else {}
        background.start(["up", str(directory.path), *arguments], variables)
        _greet(directory)
        return

    from emberfs.cli.local.supervisor import supervise

    def on_ready() -> None:
        if in_background:
            background.announce_ready(directory.logs / "supervisor.log")
        else:
            _greet(directory)

    supervise(directory, flags, chosen, port, on_ready)


def _greet(directory: ClusterDirectory) -> None:
    plan = directory.require_plan()
    quoted = printable(shlex.quote(str(directory.path)))
    shape = f"{counted(plan.storage, 'disk')}, {counted(plan.replicas, 'replica')}"
    print(f"The cluster is up at {plan.url} ({shape}).")
    print(f"Stop it with: emberfs down {quoted}", flush=True)
