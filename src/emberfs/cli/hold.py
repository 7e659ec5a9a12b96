"""`emberfs hold`."""

import asyncio
from typing import Annotated

import typer

from emberfs.cli.disks import HostsOption, IdsArgument, choose_disks, name_disks
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import parse_seconds, show_seconds
from emberfs.errors import SetupError
from emberfs.proto.manager_pb2 import STORAGE, HoldRequest


def hold(
    ids: IdsArgument = None,
    hosts: HostsOption = None,
    every: Annotated[bool, typer.Option("--all", help="Every disk of the cluster.")] = False,
    length: Annotated[
        str, typer.Option("--for", metavar="TIME", help="As 30m or 2d; at most 30d.")
    ] = "4h",
    release: Annotated[bool, typer.Option("--release", help="End the hold now.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Keep disks' replicas from being rebuilt elsewhere while they are down for maintenance."""
    if not (ids or hosts or every):
        raise SetupError("nothing to hold; name a storage service, or pass --host or --all")
    seconds = 0 if release else parse_seconds(length)

    from emberfs.admin.cluster import Cluster
    from emberfs.client.credentials import resolve
    from emberfs.proto.methods import HOLD
    from emberfs.runtime import Runtime

    addresses, token = resolve(cluster, token)

    async def run(token: str) -> str:
        async with Cluster(Runtime(), addresses, token, timeout) as admin:
            status = await admin.look()
            chosen = choose_disks(status, ids or (), hosts or ())
            if every:
                chosen = [each for each in status.services if each.role == STORAGE]
            disks = [each.disk for each in chosen]
            await admin.ask_manager(HOLD, HoldRequest(disks=disks, seconds=seconds))
            return name_disks(chosen)

    names = asyncio.run(run(token))
    print(f"Released {names}." if release else f"Holding {names} for {show_seconds(seconds)}.")
