"""All that a comparison measured, from which its tables and its chart are made."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.compare.rows import MIB_A_SECOND, SPECS, Row
from emberfs.bench.target import MIB
from emberfs.errors import SetupError


@dataclass(frozen=True)
class Run:
    row: Row
    system: str
    method: str
    round: int
    operations: int
    size_bytes: int
    seconds: float
    client_cpu_seconds: float
    server_cpu_seconds: float
    disk_bytes: int  # That the servers read from the disk.
    network_bytes: int

    @property
    def rate(self) -> float:
        """More is better, also where the tables show the time of one operation."""
        by_size = SPECS[self.row].unit == MIB_A_SECOND
        return (self.size_bytes / MIB if by_size else self.operations) / self.seconds


@dataclass
class Record:
    machine: str
    settings: str
    runs: list[Run] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def methods(self, row: Row, system: str) -> list[list[Run]]:
        """The rounds of each method, the method with the best median first."""
        methods = defaultdict(list)
        for run in self.runs:
            if (run.row, run.system) == (row, system):
                methods[run.method].append(run)
        return sorted(methods.values(), key=median_rate, reverse=True)

    def best(self, row: Row, system: str) -> list[Run]:
        return next(iter(self.methods(row, system)), [])

    def save(self, path: Path) -> None:
        head = {name: value for name, value in vars(self).items() if name != "runs"}
        runs = ",\n".join(json.dumps(asdict(run)) for run in self.runs)  # A line for each.
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(f'{json.dumps(head)[:-1]}, "runs": [\n{runs}\n]}}\n')
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Record":
        try:
            saved = json.loads(path.read_text())
            runs = [Run(**{**run, "row": Row(run["row"])}) for run in saved["runs"]]
            return cls(**{**saved, "runs": runs})
        except (KeyError, TypeError, ValueError) as error:
            raise SetupError(
                f"{path} is not a comparison's JSON ({error!r}); give one that `make bench` wrote"
            ) from None


def median_rate(runs: list[Run]) -> float:
    return median(run.rate for run in runs)


def cpu_cost(runs: list[Run], unit_bytes: int) -> tuple[float, float]:
    """The median CPU seconds for so many bytes: the client's, and those of all servers."""
    return (
        median(run.client_cpu_seconds / run.size_bytes for run in runs) * unit_bytes,
        median(run.server_cpu_seconds / run.size_bytes for run in runs) * unit_bytes,
    )
