"""Naming disks on the command line."""

import difflib
from collections.abc import Sequence
from typing import Annotated

import typer

from emberfs.cli.text import printable
from emberfs.errors import SetupError
from emberfs.proto.manager_pb2 import STORAGE, Service, Status

IdsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[ID]...", help="Storage services, as `emberfs status` names them."),
]
HostsOption = Annotated[
    list[str] | None, typer.Option("--host", metavar="NAME", help="Every disk of this host.")
]


def choose_disks(status: Status, ids: Sequence[str], hosts: Sequence[str]) -> list[Service]:
    disks = [service for service in status.services if service.role == STORAGE]
    chosen: list[Service] = []
    for wanted in ids:
        found = [each for each in disks if wanted in (each.name, f"{each.disk:016x}")]
        chosen += found or _refuse("storage service", wanted, [each.name for each in disks])
    for wanted in hosts:
        found = [each for each in disks if each.host == wanted.strip().lower()]
        chosen += found or _refuse("host", wanted, [each.host for each in disks])
    return list({each.disk: each for each in chosen}.values())


def _refuse(kind: str, wanted: str, known: Sequence[str]) -> list[Service]:
    close = difflib.get_close_matches(wanted, sorted(set(known)), n=3, cutoff=0)
    advice = f"the nearest are {', '.join(close)}" if close else "see `emberfs status`"
    raise SetupError(printable(f"the cluster has no {kind} {wanted!r}; {advice}"))


def name_disks(disks: Sequence[Service]) -> str:
    return printable(
        ", ".join(each.name for each in disks) if len(disks) < 6 else f"{len(disks)} disks"
    )
