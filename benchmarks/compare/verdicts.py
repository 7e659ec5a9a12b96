"""Hold a record against the targets, and against what its rows claim to measure."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from benchmarks.compare.record import Record, Run, median_rate
from benchmarks.compare.rows import LIMITS, MACHINE, SPECS, TARGETS, Phase, Row, Target

_MOST_DISK_WHEN_WARM = 0.05
_LEAST_SHARE = 0.9
_LEAST_STAT_BYTES = 32  # No reply with a file's attributes is smaller.
_STATS = (Row.STAT, Row.STAT_ONE)


@dataclass(frozen=True)
class Verdict:
    target: Target
    against: str
    ratio: float
    lowest: float
    highest: float
    # Peers that should have been beaten too, but have no figure.
    absent: tuple[str, ...]
    cached: bool

    @property
    def met(self) -> bool:
        return self.ratio >= self.target.times and not self.cached

    @property
    def result(self) -> str:
        if self.cached:
            return "void: from the client's cache"
        if not self.met:
            return "missed"
        return f"met, without {' or '.join(self.absent)}" if self.absent else "met"


def verdicts(record: Record) -> Iterator[Verdict]:
    """The ratio is of medians; its lowest and highest are of runs from the same round."""
    for target in TARGETS:
        ours = record.best(target.row, target.system)
        others = {name: record.best(target.row, name) for name in target.against}
        if not ours or not any(others.values()):
            continue
        theirs = max(filter(None, others.values()), key=median_rate)
        ratio = median_rate(ours) / median_rate(theirs)
        rounds = [a.rate / b.rate for a in ours for b in theirs if a.round == b.round]
        against = LIMITS[target.row] if theirs[0].system == MACHINE else theirs[0].system
        absent = tuple(name for name, runs in others.items() if not runs)
        spread = min([ratio, *rounds]), max([ratio, *rounds])
        yield Verdict(target, against, ratio, *spread, absent, any(map(_from_cache, ours)))


def _from_cache(run: Run) -> bool:
    if run.row in _STATS:
        return run.network_bytes < _LEAST_STAT_BYTES * run.operations
    return run.network_bytes < _LEAST_SHARE * run.size_bytes


def disk_share(runs: list[Run]) -> float:
    return median(run.disk_bytes / run.size_bytes for run in runs)


def network_share(runs: list[Run]) -> float:
    return median(run.network_bytes / run.size_bytes for run in runs)


def doubts(record: Record) -> Iterator[str]:
    """Where the kernel's counters say that a read came from elsewhere than it should."""
    for row, system in dict.fromkeys((run.row, run.system) for run in record.runs):
        runs, spec = record.best(row, system), SPECS[row]
        if system == MACHINE or spec.phase in (Phase.WRITE, Phase.CREATE):
            continue
        where = f"{spec.title}, {system}"
        if cached := [run.network_bytes / run.operations for run in runs if _from_cache(run)]:
            yield (
                f"{where}: only {min(cached):,.0f} bytes crossed the network for each operation, "
                "so the client had some cached"
            )
        if row in _STATS:
            continue
        share = disk_share(runs)
        if spec.phase == Phase.COLD and share < _LEAST_SHARE:
            yield f"{where}: only {share:.0%} came from the disk, so it was not cold"
        if spec.phase != Phase.COLD and share > _MOST_DISK_WHEN_WARM:
            yield f"{where}: {share:.0%} came from the disk, so it was not warm"
