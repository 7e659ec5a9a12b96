"""What the leader knows of the disks beyond their records: who is heard, and what each holds."""

from collections import deque
from collections.abc import Collection

from emberfs.manager.leadership import Term
from emberfs.manager.liveness import Liveness
from emberfs.manager.settings import ManagerSettings
from emberfs.proto.manager_pb2 import SERVING, Chain, DiskRecord, DiskReport
from emberfs.runtime import Clock

RATE_SECONDS = 20.0
"""The rate of copying is the mean over this long."""


class Fleet:
    def __init__(self, clock: Clock, term: Term, settings: ManagerSettings) -> None:
        self.liveness = Liveness(clock, term)
        self.reports: dict[int, DiskReport] = {}
        self.condemned: Collection[int] = ()
        """Dropped by the edit that is being committed, so they get no lease."""
        self._clock = clock
        self._state = term.state
        self._heal_after_seconds = settings.heal_after_seconds
        self._down_since: dict[int, float] = {}
        self._copied_bytes = 0
        self._samples: deque[tuple[float, int]] = deque()

    def hear(self, report: DiskReport) -> None:
        disk = report.service.disk
        if last := self.reports.get(disk):
            self._copied_bytes += max(
                report.service.resynced_bytes - last.service.resynced_bytes, 0
            )
        self.liveness.heard(disk)
        self.reports[disk] = report
        self._down_since.pop(disk, None)

    def survey(self) -> tuple[set[int], set[int]]:
        """The disks that are up, and those that are down. One may be neither."""
        now, up, down = self._clock.monotonic(), set(), set()
        for disk, record in self._state.disks.items():
            if not record.replaced_by and self.liveness.is_up(disk):
                up.add(disk)
            elif record.replaced_by or self.liveness.is_down(disk):
                down.add(disk)
                self._down_since.setdefault(disk, now)
        return up, down

    def is_held(self, record: DiskRecord) -> bool:
        return record.held_until * 10**9 > self._clock.wall_ns()

    def seconds_until_lost(self, disk: int) -> float:
        """Counted by this leader alone, which errs on the side of waiting."""
        now = self._clock.monotonic()
        return max(self._down_since.get(disk, now) + self._heal_after_seconds - now, 0)

    def is_lost(self, disk: int, record: DiskRecord) -> bool:
        if self.liveness.is_up(disk) or self.is_held(record):
            return False
        return record.lost or (disk in self._down_since and not self.seconds_until_lost(disk))

    def bytes_on(self, disk: int, chain: int) -> int:
        report = self.reports.get(disk)
        return report.chain_bytes.get(chain, 0) if report else 0

    def size_of(self, chain: Chain) -> int:
        head = chain.replicas[0]
        return self.bytes_on(head.disk, chain.id) if head.state == SERVING else 0

    def sample_copying(self, under_way: bool) -> None:
        now, samples = self._clock.monotonic(), self._samples
        while samples and (not under_way or samples[0][0] < now - RATE_SECONDS):
            samples.popleft()
        samples.append((now, self._copied_bytes))

    def copying_rate(self) -> float:
        if not self._samples:
            return 0.0
        (then, before), (now, after) = self._samples[0], self._samples[-1]
        return (after - before) / (now - then) if now > then else 0.0
