"""`emberfs status`."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from emberfs.cli.copying import copying_document, describe_copying, follow
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, print_columns, printable, show_seconds, show_size, show_time
from emberfs.net.rdma.settings import Mode, Settings
from emberfs.proto.manager_pb2 import Move, ReplicaState, Role, Service, Status

_STORAGE_FIELDS = (
    "data_dir",
    "used_bytes",
    "capacity_bytes",
    "free_bytes",
    "read_bytes",
    "resynced_bytes",
    "repaired_chunks",
    "rdma_bytes",
    "host",
    "rack",
    "draining",
    "lost",
    "incoming_bytes",
)


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every chain.")] = False,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait", help="First wait until it is healthy and nothing is left to copy or move."
        ),
    ] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 10,
) -> None:
    """Show the cluster's services and the health of its chains."""
    from emberfs.client.credentials import resolve

    addresses, token = resolve(cluster, token)
    if wait:
        asyncio.run(_await_rest(addresses, token, timeout))
    found, obstacles = asyncio.run(_fetch(addresses, token, timeout))
    document = status_document(found)
    document["client"] = _client(obstacles)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        print_status(document)


async def _await_rest(addresses: Sequence[str], token: str, timeout_seconds: float) -> None:
    from emberfs.admin.cluster import Cluster
    from emberfs.runtime import Runtime

    async with Cluster(Runtime(), addresses, token, timeout_seconds) as cluster:
        await cluster.look()
        began = time.monotonic()

        def is_at_rest(status: Status) -> bool:
            # A service that has only just been stopped still counts as up.
            waited_seconds = time.monotonic() - began
            heard = all(each.silent_seconds < waited_seconds / 2 for each in status.services)
            return heard and status.healthy and status.writable and status.copying.settled

        await follow(cluster, is_at_rest)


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
        "hindrance": status.hindrance or None,
        "copying": copying_document(status.copying),
        "services": [_service(each) for each in services],
        "chains": [
            {
                "id": chain.id,
                "version": chain.version,
                "quorum": chain.quorum,
                "move": {
                    "from": names.get(chain.move.source),
                    "to": names.get(chain.move.target),
                    "reason": Move.Reason.Name(chain.move.reason).lower(),
                }
                if chain.HasField("move")
                else None,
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
        fields["held_until"] = service.held_until or None
        fields["lost_in_seconds"] = round(service.lost_in_seconds) or None
    return fields


def _disk_id(disk: int) -> str:
    # Text, because many JSON readers round numbers beyond 53 bits.
    return f"{disk:016x}"


def print_status(document: dict[str, Any]) -> None:
    chains = document["chains"]
    # A replica whose service has gone silent is listed as serving until its lease is outwaited.
    up = {each.get("disk") for each in document["services"] if each["state"] == "up"}
    whole = sum(
        sum(each["state"] == "serving" and each["disk"] in up for each in chain["replicas"])
        >= len(chain["replicas"]) - bool(chain["move"])
        for chain in chains
    )
    verdict = "Healthy" if document["healthy"] else "Degraded"
    verdict += "" if document["writable"] else ", not writable"
    if document["hindrance"]:
        print(f"Not serving: {printable(document['hindrance'])}.")
    elif chains:
        print(f"{verdict}: {whole} of {counted(len(chains), 'chain')} have all replicas serving.")
    else:
        print("Not writable: there are no chains until enough storage services have joined.")
    if progress := describe_copying(document["copying"]):
        print(f"Copying: {progress}.")
    if document["copying"]["obstacle"]:
        print(f"Stuck: {document['copying']['obstacle']}.")
    print()

    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for replica in (replica for chain in chains for replica in chain["replicas"]):
        held[replica["disk"]][replica["state"]] += 1
    rows = [["SERVICE", "ROLE", "STATE", "ADDRESS", "PID", "USED", "FREE", "TRANSPORT", "REPLICAS"]]
    for service in document["services"]:
        row = [printable(str(service[key])) for key in ("id", "role", "state", "address", "pid")]
        if service["role"] == "storage":
            replicas = _describe_replicas(service, held[service["disk"]])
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


def _describe_replicas(service: dict[str, Any], states: Counter[str]) -> str:
    notes = []
    if states["syncing"] or states["waiting"] or service["incoming_bytes"]:
        copied, left = show_size(service["resynced_bytes"]), show_size(service["incoming_bytes"])
        notes.append(f"{copied} copied, {left} to come")
    if service["draining"]:
        notes.append("draining" if states else "drained")
    if service["lost"]:
        notes.append("lost")
    if service["held_until"]:
        notes.append(f"held until {show_time(service['held_until'] * 10**9)}")
    if service["lost_in_seconds"]:
        notes.append(f"given up in {show_seconds(service['lost_in_seconds'])}")
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common()) or "none"
    return f"{counts} ({'; '.join(notes)})" if notes else counts
