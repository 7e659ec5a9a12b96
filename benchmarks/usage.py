"""What a system's processes have used, by the kernel's counters."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import sub
from pathlib import Path

from benchmarks.network import received_bytes


@dataclass(frozen=True)
class Usage:
    client_cpu_seconds: float = 0
    server_cpu_seconds: float = 0
    disk_bytes: int = 0
    network_bytes: int = 0


class Meter:
    """Counts from when it is made."""

    def __init__(self, clients: Sequence[int], servers: Sequence[int]) -> None:
        self._clients = [pid for parent in clients for pid in _family(parent)]
        self._servers = [pid for parent in servers for pid in _family(parent)]
        self._start = self._totals()

    def read(self) -> Usage:
        client, servers, disk, network = map(sub, self._totals(), self._start)
        return Usage(client, servers, disk, network)

    def _totals(self) -> tuple[float, float, int, int]:
        return (
            sum(map(_cpu_seconds, self._clients)),
            sum(map(_cpu_seconds, self._servers)),
            sum(map(_disk_bytes, self._servers)),
            # A peer's traffic to its own address passes there too.
            received_bytes(self._servers[0], "lo") if self._servers else 0,
        )


def _family(pid: int) -> Iterator[int]:
    yield pid
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # Threads come and go.
            for child in listing.read_text().split():
                yield from _family(int(child))


def _cpu_seconds(pid: int) -> float:
    # The clock that clock_getcpuclockid(3) names; /proc/PID/stat counts only in hundredths.
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:
        raise ProcessLookupError(f"its process {pid} has ended") from None


def _disk_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().partition("read_bytes:")[2].split()[0])
