"""Boils the probes of many chains down to the few faults behind them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from emberfs.admin.doctor.finding import Finding, Verdict, counted, listed
from emberfs.admin.doctor.probes import Probe
from emberfs.admin.doctor.state import MAKE_ROOM
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import Service, Status

_Part = tuple[int, ...]
"""What an update passes: one disk, or the hop from one to the next."""


class _Disks:
    def __init__(self, status: Status) -> None:
        self._services = {service.disk: service for service in status.services}

    def __getitem__(self, disk: int) -> Service:
        return self._services.get(disk) or Service(name=f"disk {disk:016x}")

    def names(self, disks: Iterable[int]) -> str:
        return listed(self[disk].name for disk in disks)


def explain(probes: Sequence[Probe], status: Status) -> Iterator[Finding]:
    disks = _Disks(status)
    findings = [*_refusals(probes, disks), *_hangs(probes, disks), *_reads(probes, disks)]
    if heads := [probe.route.serving[0] for probe in probes if probe.cut_off]:
        cause = f"this host cannot use the head, {disks.names(heads)}"
        findings.append(_failed(len(heads), cause, "mend that service first"))
    yield from findings
    if probes and not findings:
        replicas = counted(sum(probe.verified for probe in probes), "replica")
        detail = f"wrote through {counted(len(probes), 'chain')}, and read it back from {replicas}"
        yield Finding("writes", Verdict.OK, detail)


def _failed(chains: int, cause: str, remedy: str) -> Finding:
    return Finding("writes", Verdict.FAILED, f"{counted(chains, 'chain')}: {cause}", remedy)


def _hung(probe: Probe) -> bool:
    return bool(probe.pending or (probe.refusal and probe.refusal.code == Code.TIMED_OUT))


def _refusals(probes: Sequence[Probe], disks: _Disks) -> Iterator[Finding]:
    full, heads, examples = [], defaultdict(list), {}
    for probe in probes:
        if not probe.refusal or _hung(probe):
            continue
        if probe.refusal.code == Code.NO_SPACE:
            full.append(min(probe.route.serving, key=lambda disk: disks[disk].free_bytes))
        else:
            heads[probe.refusal.code].append(probe.route.serving[:1] or probe.route.keepers)
            examples[probe.refusal.code] = probe.refusal.message.partition("; ")[0]
    if full:
        yield _failed(len(full), f"no space on {disks.names(full)}", MAKE_ROOM)
    for code, some in heads.items():
        names = disks.names(disk for each in some for disk in each)
        cause = f"{names} took no write (as in: {examples[code]})"
        yield _failed(len(some), cause, "see `emberfs status`, and those services' logs")


def _hangs(probes: Sequence[Probe], disks: _Disks) -> Iterator[Finding]:
    stalled: list[int] = []
    senders: dict[int, list[int]] = defaultdict(list)
    vague: list[list[_Part]] = []
    for suspects in _suspects(probes):
        match suspects:
            case [(disk,)]:
                stalled.append(disk)
            case [(sender, receiver)]:
                senders[receiver].append(sender)
            case _:
                vague.append(suspects)
    if stalled:
        cause = f"writes do not finish on {disks.names(stalled)}"
        remedy = "check the device and the kernel's log there; if it is only busy, raise --timeout"
        yield _failed(len(stalled), cause, remedy)
    for receiver, some in senders.items():
        where = f"{disks[receiver].name} at {disks[receiver].address}"
        cause = f"updates do not get from {disks.names(some)} to {where}"
        remedy = "open that address to them, or restart it with an --advertise that they can reach"
        yield _failed(len(some), cause, remedy)
    if vague:
        names = disks.names(disk for suspects in vague for part in suspects for disk in part)
        remedy = "check their devices and the network between them, or raise --timeout"
        yield _failed(len(vague), f"writes hang on or between {names}", remedy)


def _suspects(probes: Sequence[Probe]) -> Iterator[list[_Part]]:
    """For each write that hung, the parts of its chain that may be why.

    A part that another chain's write has passed is cleared. One that is the only suspect in some
    chain takes the blame in all of its chains.
    """
    cleared = {part for p in probes if not (p.refusal or p.cut_off) for part in _parts(p)}
    hung = [_stopped_at(probe) for probe in probes if _hung(probe)]
    hung = [[part for part in parts if part not in cleared] or parts for parts in hung]
    proven = {parts[0] for parts in hung if len(parts) == 1}
    for parts in hung:
        yield [part for part in parts if part in proven][:1] or parts


def _parts(probe: Probe) -> list[_Part]:
    members = probe.route.members
    return [*((disk,) for disk in members), *pairwise(members)]


def _stopped_at(probe: Probe) -> list[_Part]:
    """The last replica to have an update in hand is either storing it or passing it on."""
    members = probe.route.members
    holders = [at for at, disk in enumerate(members) if disk in probe.pending]
    if not holders:
        return _parts(probe)
    at = holders[-1]
    disk, hop = members[at : at + 1], members[at : at + 2]
    if members[at] in probe.stored:
        return [hop if probe.stored[members[at]] else disk]
    return list(dict.fromkeys([disk, hop]))


def _reads(probes: Sequence[Probe], disks: _Disks) -> Iterator[Finding]:
    failures: dict[int, list[str]] = defaultdict(list)
    for probe in probes:
        for disk, cause in probe.unread.items():
            failures[disk].append(cause.partition("; ")[0])
    for disk, causes in failures.items():
        detail = f"{counted(len(causes), 'chain')}: no read from {disks[disk].name} ({causes[0]})"
        remedy = "check its device and its log, and run `emberfs scrub`"
        yield Finding("reads", Verdict.FAILED, detail, remedy)
