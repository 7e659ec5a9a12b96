"""Turns a status and two sets of readings into the document that `top --json` prints."""

from collections.abc import Iterable, Sequence
from typing import Any

from emberfs.cli.watch.readings import Reading, Readings
from emberfs.proto.manager_pb2 import STORAGE, Role, Service, Status
from emberfs.runtime.tally import Tally

Document = dict[str, Any]
_Span = tuple[float, dict[str, Tally]]

_MAIN_METHODS = {Role.STORAGE: ("Read", "Write", "Forward"), Role.META: ("Execute",)}
"""Those that clients wait for. Some of the others last long on purpose."""


def figures(status: Status, before: Readings, after: Readings, *, stale: bool) -> Document:
    services, spans = [], []
    # Length first, so that storage-10 follows storage-9.
    for service in sorted(status.services, key=lambda each: (each.role, len(each.name), each.name)):
        earlier = before.get(service.address)
        latest = None if service.state == "down" else after.get(service.address)
        span = None
        if isinstance(latest, Reading):
            span = latest.since(earlier if isinstance(earlier, Reading) else None)
        spans += [span] if span else []
        services.append(_service(service, span, latest if isinstance(latest, str) else None))
    disks = [each for each in status.services if each.role == STORAGE and each.state != "down"]
    copying = status.copying
    rate = copying.bytes_per_second
    return {
        "healthy": status.healthy,
        "writable": status.writable,
        "stale": stale,
        "hindrance": status.hindrance or None,
        "reads": _traffic(spans, ["Read"]),
        "writes": _traffic(spans, ["Write"]),
        "metadata": _traffic(spans, ["Execute"]),
        "space": _space(disks),
        "repair": {
            "running": copying.running,
            "waiting": copying.waiting,
            "left_bytes": copying.left_bytes,
            "bytes_per_second": rate,
            "left_seconds": copying.left_bytes / rate if rate else None,
            "obstacle": copying.obstacle or None,
        },
        "services": services,
    }


def _service(service: Service, span: _Span | None, failure: str | None) -> Document:
    state = service.state
    if service.lost or (service.draining and state != "down"):
        state = "lost" if service.lost else "draining"
    row: Document = {
        "role": Role.Name(service.role).lower(),
        "id": service.name,
        "state": state,
        "unreachable": failure,
        "calls": _traffic([span], _MAIN_METHODS.get(service.role, span[1])) if span else None,
    }
    if service.role == STORAGE:
        row["reads"] = _traffic([span], ["Read"]) if span else None
        row["writes"] = _traffic([span], ["Write", "Forward"]) if span else None
        row["space"] = _space([service])
        row["incoming_bytes"] = service.incoming_bytes
    return row


def _traffic(spans: Sequence[_Span], methods: Iterable[str]) -> Document:
    found = [(seconds, each[name]) for name in methods for seconds, each in spans if name in each]
    total = Tally()
    for _, tally in found:
        total.add(tally)
    return {
        "per_second": sum(tally.calls / seconds for seconds, tally in found),
        "bytes_per_second": sum((t.received_bytes + t.sent_bytes) / s for s, t in found),
        "errors_per_second": sum(_errors(tally) / seconds for seconds, tally in found),
        "p50_seconds": total.quantile_seconds(0.5),
        "p99_seconds": total.quantile_seconds(0.99),
    }


def _errors(tally: Tally) -> int:
    # Turning callers away is a standby's job.
    return tally.errors.total() - tally.errors["NOT_LEADER"]


def _space(disks: Sequence[Service]) -> Document:
    names = ("capacity_bytes", "used_bytes", "free_bytes")
    return {name: sum(getattr(disk, name) for disk in disks) for name in names}
