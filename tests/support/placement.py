"""Clusters that exist only as the planner's input, and measures of its output."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from random import Random

from emberfs.manager.planner import Disk, Placed, Plan, Step, finish, lay_out, plan

MIB = 1 << 20
TIB = 1 << 40


@dataclass
class Model:
    disks: dict[int, Disk] = field(default_factory=dict)
    chains: list[Placed] = field(default_factory=list)
    """By id."""

    def copy(self) -> "Model":
        return Model(dict(self.disks), list(self.chains))

    def add_host(
        self, host: str, disks: int = 1, capacity_bytes: int = TIB, rack: str = ""
    ) -> list[int]:
        first = max(self.disks, default=0) + 1
        ids = list(range(first, first + disks))
        self.disks |= {disk: Disk(disk, host, rack, capacity_bytes, True, False) for disk in ids}
        return ids

    def disks_of(self, host: str) -> list[int]:
        return [disk.id for disk in self.disks.values() if disk.host == host]

    def change(self, ids: Iterable[int], **fields) -> None:
        self.disks |= {disk: replace(self.disks[disk], **fields) for disk in ids}

    def drain(self, ids: Iterable[int]) -> None:
        self.change(ids, accepts=False, must_leave=True)

    def lay_out(self, replicas: int = 3) -> None:
        self.add_chains(finish(lay_out(list(self.disks.values()), replicas, self.chains)))

    def add_chains(self, chains: Iterable[tuple[int, ...]]) -> None:
        for disks in chains:
            self.chains.append(Placed(len(self.chains), disks, 0))

    def write(self, rng: Random, mean_bytes: float, uneven: float = 0.3) -> None:
        """Add to every chain."""
        self.chains = [
            replace(
                c, size_bytes=c.size_bytes + int(mean_bytes * (1 + rng.uniform(-1, 1) * uneven))
            )
            for c in self.chains
        ]

    def drift(self, rng: Random, part: float) -> None:
        self.chains = [
            replace(c, size_bytes=int(c.size_bytes * (1 + rng.uniform(-part, part))))
            for c in self.chains
        ]

    def plan(self) -> Plan:
        return finish(plan(list(self.disks.values()), self.chains))

    def move(self, step: Step) -> None:
        chain = self.chains[step.chain]
        assert step.source in chain.disks and step.target not in chain.disks, (step, chain)
        kept = [disk for disk in chain.disks if disk != step.source]
        self.chains[step.chain] = replace(chain, disks=(*kept, step.target))

    def apply(self, planned: Plan) -> Plan:
        for step in planned.moves:
            self.move(step)
        self.add_chains(planned.new_chains)
        return planned

    def replan(self) -> Plan:
        return self.apply(self.plan())

    def is_still(self) -> bool:
        planned = self.plan()
        return not planned.moves and not planned.new_chains

    def used(self) -> dict[int, int]:
        used = dict.fromkeys(self.disks, 0)
        for chain in self.chains:
            for disk in chain.disks:
                used[disk] += chain.size_bytes
        return used

    def counts(self) -> Counter[int]:
        return Counter(disk for chain in self.chains for disk in chain.disks)

    def fill_ratio(self) -> float:
        """Of the fullest disk to the emptiest, among those that stay."""
        used = self.used()
        fills = [used[d.id] / d.capacity_bytes for d in self.disks.values() if not d.must_leave]
        return max(fills) / min(fills)

    def moved_bytes(self, planned: Plan) -> int:
        return sum(self.chains[step.chain].size_bytes for step in planned.moves)

    def fair_share_bytes(self, ids: Iterable[int]) -> float:
        capacity = sum(disk.capacity_bytes for disk in self.disks.values())
        share = sum(self.disks[disk].capacity_bytes for disk in ids) / capacity
        return share * sum(self.used().values())

    def extra_read_ratios(self) -> tuple[float, float]:
        """The largest extra read load over the mean, whichever host fails: by host, and by disk.

        Chains are read equally, and a lost replica's reads split over the chain's others. Load is
        taken relative to capacity, as it is before the failure.
        """
        disks = {disk.id: disk for disk in self.disks.values() if not disk.must_leave}
        capacity: Counter[str] = Counter()
        for disk in disks.values():
            capacity[disk.host] += disk.capacity_bytes
        extra: dict[str, Counter[int]] = {host: Counter() for host in capacity}
        for chain in self.chains:
            for failed in {disks[disk].host for disk in chain.disks}:
                left = [disk for disk in chain.disks if disks[disk].host != failed]
                for disk in left:
                    extra[failed][disk] += 1 / len(left) - 1 / len(chain.disks)
        by_host = by_disk = 0.0
        for failed, loads in extra.items():
            mean = loads.total() / (capacity.total() - capacity[failed])
            hosts: Counter[str] = Counter()
            for disk, load in loads.items():
                hosts[disks[disk].host] += load
                by_disk = max(by_disk, load / disks[disk].capacity_bytes / mean)
            by_host = max(by_host, *(load / capacity[host] / mean for host, load in hosts.items()))
        return by_host, by_disk


def cluster(hosts: int, disks: int, racks: int = 0, capacities: tuple[int, ...] = (TIB,)) -> Model:
    """Hosts h0, h1, ... take the racks and the disk capacities in turn."""
    model = Model()
    for number in range(hosts):
        rack = f"r{number % racks}" if racks else ""
        model.add_host(f"h{number}", disks, capacities[number % len(capacities)], rack)
    return model
