"""`emberfs status`."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, print_columns, printable, show_size
from emberfs.proto.manager_pb2 import ReplicaState, Role, Service, Status

_STORAGE_FIELDS = (
    "data_dir",
    "used_bytes",
    "capacity_bytes",
    "free_bytes",
    "read_bytes",
    "resynced_bytes",
    "repaired_chunks",
)


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every chain.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 10,
) -> None:
    """Show the cluster's services and the health of its chains."""
    from emberfs.client.credentials import resolve

    addresses, token = resolve(cluster, token)
    document = status_document(asyncio.run(_fetch(addresses, token, timeout)))
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        print_status(document)


async def _fetch(addresses: Sequence[str], token: str, timeout_seconds: float) -> Status:
    from emberfs.chains.managers import Managers
    from emberfs.net.client import FrameChannels
    from emberfs.proto.common_pb2 import Empty
    from emberfs.proto.methods import GET_STATUS
    from emberfs.runtime import Runtime

    runtime = Runtime()
    channels = FrameChannels(runtime, token)
    try:
        managers = Managers(runtime, channels, addresses)
        return await managers.call(GET_STATUS, Empty(), timeout_seconds=timeout_seconds)
    finally:
        await channels.close()


def status_document(status: Status) -> dict[str, Any]:
    names = {each.disk: each.name for each in status.services if each.role == Role.STORAGE}
    # Length first, so that storage-10 follows storage-9.
    services = sorted(status.services, key=lambda each: (each.role, len(each.name), each.name))
    return {
        "healthy": status.healthy,
        "writable": status.writable,
        "cluster_id": status.cluster_id,
        "services": [_service(each) for each in services],
        "chains": [
            {
                "id": chain.id,
                "version": chain.version,
                "quorum": chain.quorum,
                "replicas": [
                    {
                        "service": names.get(replica.disk),
                        "disk": _disk_id(replica.disk),
                        "state": ReplicaState.Name(replica.state).lower().replace("_", "-"),
                    }
                    for replica in chain.replicas
                ],
            }
            for chain in status.routing.chains
        ],
    }


def _service(service: Service) -> dict[str, Any]:
    fields = {
        "role": Role.Name(service.role).lower(),
        "id": service.name,
        "address": service.address,
        "pid": service.pid,
        "state": service.state,
    }
    if service.role == Role.STORAGE:
        fields["disk"] = _disk_id(service.disk)
        fields |= {name: getattr(service, name) for name in _STORAGE_FIELDS}
    return fields


def _disk_id(disk: int) -> str:
    # Text, because many JSON readers round numbers beyond 53 bits.
    return f"{disk:016x}"


def print_status(document: dict[str, Any]) -> None:
    chains = document["chains"]
    # A replica whose service has gone silent is listed as serving until its lease is outwaited.
    up = {each.get("disk") for each in document["services"] if each["state"] == "up"}
    whole = sum(
        all(each["state"] == "serving" and each["disk"] in up for each in chain["replicas"])
        for chain in chains
    )
    verdict = "Healthy" if document["healthy"] else "Degraded"
    verdict += "" if document["writable"] else ", not writable"
    if chains:
        print(f"{verdict}: {whole} of {counted(len(chains), 'chain')} have all replicas serving.\n")
    else:
        print("Not writable: there are no chains until enough storage services have joined.\n")

    rows = [["SERVICE", "ROLE", "STATE", "ADDRESS", "PID", "USED", "FREE", "REPLICAS"]]
    for service in document["services"]:
        row = [printable(str(service[key])) for key in ("id", "role", "state", "address", "pid")]
        if service["role"] == "storage":
            states = Counter(
                replica["state"]
                for chain in chains
                for replica in chain["replicas"]
                if replica["disk"] == service["disk"]
            )
            replicas = ", ".join(f"{count} {state}" for state, count in states.most_common())
            if states["syncing"] or states["waiting"]:
                replicas += f" ({show_size(service['resynced_bytes'])} copied)"
            row += [show_size(service["used_bytes"]), show_size(service["free_bytes"]), replicas]
        rows.append(row)
    print_columns(rows, right={4, 5, 6})
