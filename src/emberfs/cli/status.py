"""`emberfs status`."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, print_columns, printable, show_size
from emberfs.net.rdma.settings import Mode, Settings
from emberfs.proto.manager_pb2 import ReplicaState, Role, Service, Status

_STORAGE_FIELDS = (
    "data_dir",
    "used_bytes",
    "capacity_bytes",
    "free_bytes",
    "read_bytes",
    "resynced_bytes",
    "repaired_chunks",
    "rdma_bytes",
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
    found, obstacles = asyncio.run(_fetch(addresses, token, timeout))
    document = status_document(found)
    document["client"] = _client(obstacles)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        print_status(document)


async def _fetch(
    addresses: Sequence[str], token: str, timeout_seconds: float
) -> tuple[Status, dict[str, str | None]]:
    """Also, by the name of each storage service that is up, what keeps us from RDMA with it."""
    from emberfs.chains.managers import Managers
    from emberfs.net.client import FrameChannels
    from emberfs.proto.common_pb2 import Empty
    from emberfs.proto.methods import GET_STATUS
    from emberfs.runtime import Runtime

    runtime = Runtime()
    channels = FrameChannels(runtime, token)
    try:
        managers = Managers(runtime, channels, addresses)
        found = await managers.call(GET_STATUS, Empty(), timeout_seconds=timeout_seconds)

        async def obstacle(service: Service) -> tuple[str, str | None]:
            if not service.rdma_port:
                return service.name, "the service has no RDMA; run `emberfs doctor` on its host"
            return service.name, await channels.why_not_rdma(service.address, timeout_seconds)

        up = [each for each in found.services if each.role == Role.STORAGE and each.state == "up"]
        return found, dict(await asyncio.gather(*map(obstacle, up)))
    finally:
        await channels.close()


def _client(obstacles: dict[str, str | None]) -> dict[str, Any]:
    otherwise = "none" if Settings.from_environment().mode == Mode.RDMA else "tcp"
    storage = {name: otherwise if obstacle else "rdma" for name, obstacle in obstacles.items()}
    used = set(storage.values()) or {otherwise}
    return {
        "transport": "mixed" if len(used) > 1 else used.pop(),
        "storage": storage,
        "why_not_rdma": {name: obstacle for name, obstacle in obstacles.items() if obstacle},
    }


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
        fields["transport"] = "rdma" if service.rdma_port else "tcp"
        fields["rdma_port"] = service.rdma_port or None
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

    rows = [["SERVICE", "ROLE", "STATE", "ADDRESS", "PID", "USED", "FREE", "TRANSPORT", "REPLICAS"]]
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
            row += [show_size(service["used_bytes"]), show_size(service["free_bytes"])]
            row += [service["transport"], replicas]
        rows.append(row)
    print_columns(rows, right={4, 5, 6})
    if client := document.get("client"):
        print(f"\nThis client's transport: {client['transport']}")
        for service in document["services"]:
            why = service["role"] == "storage" and client["why_not_rdma"].get(service["id"])
            if why and (service["rdma_port"] or client["storage"][service["id"]] == "none"):
                print(printable(f"  {service['id']}: {why}"))
