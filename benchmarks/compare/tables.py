"""A record as Markdown."""

from collections.abc import Iterator
from statistics import median

from benchmarks.compare.record import Record, Run, cpu_cost, median_rate
from benchmarks.compare.rows import API, MACHINE, MICROSECONDS, MOUNT, RIVALS, SPECS, Row
from benchmarks.compare.verdicts import disk_share, doubts, network_share, verdicts
from benchmarks.driver import markdown
from emberfs.bench.pattern import BLOCK_BYTES

_SYSTEMS = (API, MOUNT, *RIVALS)
_READS = (Row.READ_WARM, Row.READ_COLD, Row.RANDOM_WARM, Row.RANDOM_COLD)


def report(record: Record) -> str:
    """The targets and the trouble come last, where a terminal leaves them in sight."""
    return _document(record, _details(record) | _results(record))


def split_report(record: Record) -> tuple[str, str]:
    """The details, and the results."""
    return _document(record, _details(record)), _document(record, _results(record))


def _details(record: Record) -> dict[str, str]:
    return {
        "Every method": _methods(record),
        "Bytes from the disk / over the network, for each byte read": _sources(record),
    }


def _results(record: Record) -> dict[str, str]:
    return {
        "Median (lowest to highest), by each system's best method": _summary(record),
        "CPU time of the client / of all servers": _cpu(record),
        "Targets": _targets(record),
        "Doubts": "\n".join(f"- {doubt}" for doubt in (*doubts(record), *record.notes)),
        "Failures": "\n".join(f"- {failure}" for failure in record.failures),
    }


def _document(record: Record, sections: dict[str, str]) -> str:
    parts = [f"### {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join([f"{record.machine}. {record.settings}.", *parts]) + "\n"


def figure(run: Run) -> str:
    return f"{_shown(run):,.0f} {SPECS[run.row].unit}"


def _summary(record: Record) -> str:
    lines = []
    for row in _measured(record):
        best = {system: record.best(row, system) for system in (*_SYSTEMS, MACHINE)}
        peer = max((median_rate(best[name]) for name in RIVALS if best[name]), default=None)
        ratios = [
            f"{median_rate(best[name]) / peer:.2f}" if peer and best[name] else ""
            for name in (API, MOUNT)
        ]
        lines.append([_title(row), *map(_spread, best.values()), *ratios])
    return markdown(["", *_SYSTEMS, MACHINE, "API ÷ best peer", "Mount ÷ best peer"], lines)


def _targets(record: Record) -> str:
    judged = list(verdicts(record))
    lines = [
        [
            f"{each.target.system}: {SPECS[each.target.row].title}",
            each.against,
            f"{each.ratio:.2f} ({each.lowest:.2f} to {each.highest:.2f})",
            f"{each.target.times:g}",
            each.result if each.met else f"**{each.result}**",
        ]
        for each in judged
    ]
    if not lines:
        return ""
    table = markdown(["", "Against", "Times as fast", "Target", "Result"], lines)
    return f"{table}\n\n{sum(each.met for each in judged)} of {len(judged)} are met."


def _cpu(record: Record) -> str:
    def cell(runs: list[Run], per_gib: bool) -> str:
        client, servers = cpu_cost(runs, 2**30 if per_gib else 10**6 * BLOCK_BYTES)
        return f"{client:.2f} / {servers:.2f}"

    lines = []
    for row in (row for row in _measured(record) if row in _READS):
        per_gib = row in (Row.READ_WARM, Row.READ_COLD)
        best = [record.best(row, system) for system in _SYSTEMS]
        title = f"{SPECS[row].title}, {'s for each GiB' if per_gib else 'µs for each read'}"
        lines.append([title, *(cell(runs, per_gib) if runs else "" for runs in best)])
    return markdown(["", *_SYSTEMS], lines) if lines else ""


def _sources(record: Record) -> str:
    def cell(runs: list[Run]) -> str:
        return f"{disk_share(runs):.2f} / {network_share(runs):.2f}" if runs else ""

    lines = [
        [SPECS[row].title, *(cell(record.best(row, system)) for system in _SYSTEMS)]
        for row in _measured(record)
        if row in (*_READS, Row.RANDOM_128K, Row.LATENCY, Row.SMALL_READ, Row.SMALL_READ_ONE)
    ]
    return markdown(["", *_SYSTEMS], lines) if lines else ""


def _methods(record: Record) -> str:
    lines = [
        [_title(row), system, runs[0].method, _spread(runs)]
        for row in _measured(record)
        for system in (*_SYSTEMS, MACHINE)
        for runs in record.methods(row, system)
    ]
    return markdown(["", "System", "Method", "Median (lowest to highest)"], lines)


def _measured(record: Record) -> Iterator[Row]:
    return (row for row in Row if any(run.row == row for run in record.runs))


def _title(row: Row) -> str:
    return f"{SPECS[row].title}, {SPECS[row].unit}"


def _shown(run: Run) -> float:
    return 1e6 / run.rate if SPECS[run.row].unit == MICROSECONDS else run.rate


def _spread(runs: list[Run]) -> str:
    values = [_shown(run) for run in runs]
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})" if runs else ""
