"""`emberfs drain`."""

import asyncio
from typing import Annotated

import typer

from emberfs.cli.copying import follow
from emberfs.cli.disks import HostsOption, IdsArgument, choose_disks, name_disks
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.errors import SetupError
from emberfs.proto.manager_pb2 import DrainRequest, Status


def drain(
    ids: IdsArgument = None,
    hosts: HostsOption = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Let the disks take their share again.")
    ] = False,
    allow_fewer_hosts: Annotated[
        bool,
        typer.Option("--allow-fewer-hosts", help="Even if replicas must share a host or a rack."),
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once it has begun.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 60,
) -> None:
    """Move every replica off some disks, so that they can be taken out.

    Each is copied before it is dropped. The managers do the work, which goes on if this command is
    interrupted. For a disk that is dead, this rebuilds its replicas without the usual delay.
    """
    if not ids and not hosts:
        raise SetupError("nothing to drain; name a storage service, or pass --host")

    from emberfs.admin.cluster import Cluster
    from emberfs.client.credentials import resolve
    from emberfs.proto.methods import DRAIN
    from emberfs.runtime import Runtime

    addresses, token = resolve(cluster, token)

    async def run(token: str) -> None:
        async with Cluster(Runtime(), addresses, token, timeout) as admin:
            chosen = choose_disks(await admin.look(), ids or (), hosts or ())
            disks, names = {each.disk for each in chosen}, name_disks(chosen)
            request = DrainRequest(disks=disks, cancel=cancel, allow_fewer_hosts=allow_fewer_hosts)
            await admin.ask_manager(DRAIN, request)
            if cancel:
                print(f"No longer draining {names}.")
            elif detach:
                print(f"Draining {names}. Follow it with `emberfs status`.")
            else:
                await follow(admin, lambda status: _are_empty(status, disks))
                print(f"Drained {names}: no chain has a replica there.")

    asyncio.run(run(token))


def _are_empty(status: Status, disks: set[int]) -> bool:
    if any(each.disk in disks and not each.draining for each in status.services):
        raise SetupError("the drain was cancelled meanwhile; run this again to resume it")
    replicas = (replica for chain in status.routing.chains for replica in chain.replicas)
    return not status.hindrance and all(replica.disk not in disks for replica in replicas)
