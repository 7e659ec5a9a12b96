"""`top`'s figures as text."""

from collections.abc import Sequence

from emberfs.cli.text import counted, print_columns, printable, show_size
from emberfs.cli.watch.figures import Document

_HEADINGS = ["SERVICE", "STATE", "READ/S", "WRITE/S", "CALLS/S", "ERR/S", "P50", "P99"]
_HEADINGS += ["USED", "FREE", "TO COPY"]
_WELL = ("up", "leader", "standby")
_MAX_NOTES = 3


def print_figures(document: Document, most_lines: int | None = None) -> None:
    """If not all services fit, those in trouble come first, and then the busiest."""
    services = document["services"]
    lines = [*_summary(document), *_notes(services), ""]
    print("\n".join(map(printable, lines)))
    shown = services
    if most_lines is not None and len(lines) + 1 + len(services) > most_lines:
        shown = sorted(services, key=_urgency, reverse=True)[: max(most_lines - len(lines) - 2, 0)]
    print_columns([_HEADINGS, *map(_row, shown)], right=range(2, len(_HEADINGS)))
    if len(shown) < len(services):
        print(f"and {len(services) - len(shown):,} more, which `emberfs top --once` lists")


def _summary(document: Document) -> list[str]:
    verdict = "Healthy" if document["healthy"] else "Degraded"
    verdict += "" if document["writable"] else ", not writable"
    verdict = "Health unknown" if document["stale"] else verdict
    disks = [each for each in document["services"] if each["role"] == "storage"]
    up = sum(each["state"] not in ("down", "lost") for each in disks)
    used, free = (show_size(document["space"][key]) for key in ("used_bytes", "free_bytes"))
    lines = [f"{verdict}. {up:,} of {counted(len(disks), 'disk')} up: {used} used, {free} free."]
    if document["stale"]:
        lines.append("No manager answers, so states, space and repair are as last seen.")
    lines += [document["hindrance"]] if document["hindrance"] else []
    for name in ("reads", "writes", "metadata"):
        each = document[name]
        size = "" if name == "metadata" else f"{show_size(round(each['bytes_per_second']))}/s"
        lines.append(
            f"{name.capitalize():<8} {size:>12} {_count(each['per_second']):>9} calls/s"
            f"   p50 {_duration(each['p50_seconds']):>7}   p99 {_duration(each['p99_seconds']):>7}"
        )
    return [*lines, f"Repair   {_repair(document['repair'])}"]


def _repair(repair: Document) -> str:
    parts = []
    if repair["running"] or repair["waiting"]:
        parts.append(f"{counted(repair['running'], 'replica')} copying")
        parts += [f"{repair['waiting']:,} waiting", f"{show_size(repair['left_bytes'])} left"]
        if repair["left_seconds"] is not None:
            rate = show_size(round(repair["bytes_per_second"]))
            parts.append(f"{_duration(repair['left_seconds'])} at {rate}/s")
    parts += [repair["obstacle"]] if repair["obstacle"] else []
    return ", ".join(parts) or "nothing to copy"


def _notes(services: Sequence[Document]) -> list[str]:
    silent = [each for each in services if each["unreachable"]]
    return [f"Cannot read {each['id']}: {each['unreachable']}" for each in silent[:_MAX_NOTES]]


def _urgency(service: Document) -> tuple[bool, bool, bool, float, float]:
    calls = service["calls"] or {}
    return (
        service["state"] not in _WELL or bool(service["unreachable"]),
        bool(calls.get("errors_per_second") or service.get("incoming_bytes")),
        service["role"] != "storage",
        calls.get("bytes_per_second", 0),
        calls.get("per_second", 0),
    )


def _row(service: Document) -> list[str]:
    row = [printable(service["id"]), "silent" if service["unreachable"] else service["state"]]
    for each in (service.get("reads"), service.get("writes")):
        row.append(show_size(round(each["bytes_per_second"])) if each else "-")
    if calls := service["calls"]:
        row += [_count(calls["per_second"]), _count(calls["errors_per_second"])]
        row += [_duration(calls["p50_seconds"]), _duration(calls["p99_seconds"])]
    else:
        row += ["-"] * 4
    if space := service.get("space"):
        row += [show_size(space["used_bytes"]), show_size(space["free_bytes"])]
        row.append(show_size(service["incoming_bytes"]) if service["incoming_bytes"] else "-")
    return row


def _count(rate: float) -> str:
    return f"{rate:.1f}" if 0 < rate < 10 else f"{rate:,.0f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    units = ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))
    size, unit = next((each for each in units if seconds >= each[0]), (1e-6, "us"))
    return f"{_count(seconds / size)} {unit}"
