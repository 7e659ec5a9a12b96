"""What the managers' own account of the cluster gives away."""

import ipaddress
from collections import Counter
from collections.abc import Iterator

from emberfs.address import split_address
from emberfs.admin.doctor.finding import Finding, Verdict, counted, from_line, listed
from emberfs.chains.table import Route
from emberfs.chunk import DEFAULT_CHUNK_BYTES
from emberfs.proto.chains import host_of, replica_count
from emberfs.proto.manager_pb2 import META, SERVING, STORAGE, Chain, Replica, Service, Status

NEARLY_FULL = 0.9
MAKE_ROOM = "remove files, or add a disk with `emberfs serve storage`"
_START = "start each again, or start an empty disk under its name"


def check_state(status: Status) -> Iterator[Finding]:
    disks = {service.disk: service for service in status.services if service.role == STORAGE}
    if status.hindrance:
        yield from_line("leases", Verdict.FAILED, status.hindrance)
    yield from _addresses(status)
    yield from _meta_servers(status)
    yield from _absent_disks(status, disks)
    yield from _space([service for service in disks.values() if service.state == "up"])
    yield from _chains(status, disks)
    yield from _spread(status, disks)
    if status.copying.obstacle:
        yield from_line("moves", Verdict.WARNING, status.copying.obstacle)


def _addresses(status: Status) -> Iterator[Finding]:
    running = [s for s in status.services if s.role in (META, STORAGE) and s.state == "up"]
    local = [service for service in running if _is_loopback(service.address)]
    others = {split_address(s.address)[0] for s in running if not _is_loopback(s.address)}
    if local and others:
        names = listed(f"{service.name} at {service.address}" for service in local)
        yield Finding(
            "addresses",
            # A single other address may be this same host's.
            Verdict.FAILED if len(others) > 1 else Verdict.WARNING,
            f"other hosts cannot reach a loopback address: {names}",
            "restart each with --listen and --advertise on the cluster's network",
        )


def _is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _meta_servers(status: Status) -> Iterator[Finding]:
    servers = [service for service in status.services if service.role == META]
    remedy = "start it with `emberfs serve meta`; its log says what it waits for"
    if not any(service.state == "up" for service in servers):
        yield Finding("meta", Verdict.FAILED, "no meta server is up", remedy)
    elif down := [service.name for service in servers if service.state != "up"]:
        yield Finding("meta", Verdict.WARNING, f"down: {listed(down)}", remedy)


def _absent_disks(status: Status, disks: dict[int, Service]) -> Iterator[Finding]:
    in_use = {replica.disk for chain in status.routing.chains for replica in chain.replicas}
    down = [service for disk, service in disks.items() if service.state != "up" and disk in in_use]
    if lost := [s.name for s in down if s.lost]:
        detail = f"lost, and not yet rebuilt elsewhere: {listed(lost)}"
        yield Finding("disks", Verdict.FAILED, detail, f"wait for the rebuild, or {_START}")
    if held := [s.name for s in down if s.held_until and not s.lost]:
        detail = f"down, and held for maintenance: {listed(held)}"
        remedy = "start each again, or end the hold with `emberfs hold --release`"
        yield Finding("disks", Verdict.WARNING, detail, remedy)
    if rest := [f"{s.name} at {s.address}" for s in down if not (s.lost or s.held_until)]:
        yield Finding("disks", Verdict.FAILED, f"down: {listed(rest)}", _START)


def _space(disks: list[Service]) -> Iterator[Finding]:
    # Not by capacity: the file system underneath may run out first.
    taken = {s.name: s.used_bytes / max(s.used_bytes + s.free_bytes, 1) for s in disks}
    full = {service.name for service in disks if service.free_bytes < DEFAULT_CHUNK_BYTES}
    tight = [
        f"{n} ({share:.0%})" for n, share in taken.items() if share >= NEARLY_FULL and n not in full
    ]
    if full:
        yield Finding("space", Verdict.FAILED, f"full: {listed(full)}", MAKE_ROOM)
    if tight:
        yield Finding("space", Verdict.WARNING, f"nearly full: {listed(tight)}", MAKE_ROOM)
    if taken and not (full or tight):
        yield Finding("space", Verdict.OK, f"the fullest disk is {max(taken.values()):.0%} full")


def _chains(status: Status, disks: dict[int, Service]) -> Iterator[Finding]:
    def resting(chains: list[Chain]) -> str:
        absent = {r.disk for chain in chains for r in _own(chain) if r.state != SERVING}
        return listed(disks[d].name if d in disks else f"disk {d:016x}" for d in absent)

    if not status.routing.chains:
        remedy = "start as many storage services as the managers' --disks and --replicas ask for"
        detail = f"there are none yet, with {counted(len(disks), 'disk')}"
        yield Finding("chains", Verdict.FAILED, detail, remedy)
        return
    stopped, short = [], []
    for chain in status.routing.chains:
        route = Route.of(chain)
        if not route.writable:
            stopped.append(chain)
        elif len(route.serving) < replica_count(chain):
            short.append(chain)
    if stopped:
        yield Finding(
            "chains",
            Verdict.FAILED,
            f"no quorum in {counted(len(stopped), 'chain')}, without {resting(stopped)}",
            "start those disks; if they are gone for good, see `emberfs recover`",
        )
    if short:
        yield Finding(
            "chains",
            Verdict.WARNING,
            f"too few replicas in {counted(len(short), 'chain')}, without {resting(short)}",
            "start those that are down; `emberfs status` shows the others catching up",
        )
    if not (stopped or short):
        count = counted(len(status.routing.chains), "chain")
        yield Finding("chains", Verdict.OK, f"{count}, with every replica serving")


def _own(chain: Chain) -> list[Replica]:
    """Without the one that a move is still filling."""
    return [replica for replica in chain.replicas if replica.disk != chain.move.target]


def _spread(status: Status, disks: dict[int, Service]) -> Iterator[Finding]:
    hosts = {disk: host_of(service) for disk, service in disks.items()}
    available = {hosts[d] for d, s in disks.items() if s.state == "up" and not s.draining}
    if len(available) < 2:
        return
    crowded: list[str] = []
    for chain in status.routing.chains:
        # As it will be after its move.
        staying = [r.disk for r in chain.replicas if r.disk != chain.move.source]
        shares = Counter(hosts[disk] for disk in staying if disk in hosts).most_common(1)
        crowded += [host for host, count in shares if count > 1]
    if crowded:
        needed = max(map(replica_count, status.routing.chains))
        yield Finding(
            "placement",
            Verdict.WARNING,
            f"replicas share a host in {counted(len(crowded), 'chain')}: {listed(crowded)}",
            f"add hosts: {needed} replicas need {needed}, and there are {len(available)}"
            if len(available) < needed
            else "wait for the moves that `emberfs status` shows, or add disks to the other hosts",
        )
