"""Rounds of measurements, summed up as Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from benchmarks.driver import markdown
from emberfs.bench.report import TITLES
from emberfs.bench.workloads import Measurement

# How many times the best peer's rate the API is meant to reach.
GOALS = {
    "loader_4k": 8.0,
    "loader_115k": 2.0,
    "checkpoint_save": 1.0,
    "checkpoint_load": 2.0,
}
# Only this peer has the data on every disk when fsync returns, as emberfs does.
DURABLE_PEER = "GlusterFS"


class Results:
    def __init__(self) -> None:
        # By (system, workload), then by method: one rate a round.
        self._rates: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
        self._units: dict[str, str] = {}

    def add(self, system: str, result: Measurement) -> None:
        self._rates[system, result.name].setdefault(result.method, []).append(result.rate)
        self._units[result.name] = result.unit

    def best(self, system: str, workload: str) -> tuple[str, list[float]]:
        """The method with the highest median, and its rates."""
        return max(self._rates[system, workload].items(), key=lambda item: median(item[1]))

    def summary(self, ours: Sequence[str], peers: Sequence[str]) -> str:
        rows = []
        for workload in self._workloads():
            cells = [_cell(self.best(system, workload)[1]) for system in (*ours, *peers)]
            ratios = [f"{self._ratio(system, peers, workload):.2f}" for system in ours]
            rows.append([self._title(workload), *cells, *ratios])
        return markdown(["", *ours, *peers, *(f"{system} / best peer" for system in ours)], rows)

    def goals(self, system: str, peers: Sequence[str]) -> str:
        rows = []
        for workload, goal in GOALS.items():
            if workload not in self._units:
                continue
            durable = workload == "checkpoint_save" and DURABLE_PEER in peers
            peer = DURABLE_PEER if durable else self._best_peer(peers, workload)
            ratio = self._ratio(system, [peer], workload)
            against = f"{peer} ({self.best(peer, workload)[0]})"
            verdict = "met" if ratio >= goal else "missed"
            rows.append([TITLES[workload], against, f"{ratio:.2f}", f"{goal:g}", verdict])
        return markdown([system, "Against", "Ratio", "Goal", "Result"], rows)

    def methods(self) -> str:
        """Every figure, also those that a better method replaced in the summary."""
        rows = [
            [self._title(workload), system, method, _cell(rates)]
            for workload in self._workloads()
            for (system, name), methods in self._rates.items()
            if name == workload
            for method, rates in methods.items()
        ]
        return markdown(["", "System", "Method", "Rate"], rows)

    def _workloads(self) -> list[str]:
        return [workload for workload in TITLES if workload in self._units]

    def _title(self, workload: str) -> str:
        return f"{TITLES[workload]}, {self._units[workload]}"

    def _median(self, system: str, workload: str) -> float:
        return median(self.best(system, workload)[1])

    def _best_peer(self, peers: Sequence[str], workload: str) -> str:
        return max(peers, key=lambda peer: self._median(peer, workload))

    def _ratio(self, system: str, peers: Sequence[str], workload: str) -> float:
        peer = self._best_peer(peers, workload)
        return self._median(system, workload) / self._median(peer, workload)


def _cell(rates: Sequence[float]) -> str:
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
