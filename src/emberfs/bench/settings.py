"""What to run, and how much of it."""

from dataclasses import dataclass
from enum import StrEnum

from emberfs.errors import SetupError


class Workload(StrEnum):
    WRITE = "write"
    READ = "read"
    RANDOM = "random"
    SMALL = "small"
    LOADER = "loader"
    CHECKPOINT = "checkpoint"
    KVCACHE = "kvcache"
    SORT = "sort"


BASIC = (Workload.WRITE, Workload.READ, Workload.RANDOM, Workload.SMALL)
"""What runs by default. The others are whole applications."""


@dataclass(frozen=True)
class Settings:
    size_bytes: int = 1 << 30
    seconds: float = 3.0
    files: int = 2000
    # A target that takes batches keeps many requests in flight from one process; any other
    # needs a process for each. None picks by that.
    jobs: int | None = None
    batch: int = 1024

    def __post_init__(self) -> None:
        if not 4096 <= self.size_bytes <= 1 << 44 or self.size_bytes % 4096:
            raise SetupError(
                f"a size of {self.size_bytes} bytes cannot be used; "
                "give --size a multiple of 4KiB, up to 16TiB"
            )
        for flag, value, least, most in (
            ("--seconds", self.seconds, 0.01, 86_400),
            ("--files", self.files, 1, 1_000_000),
            ("--jobs", 1 if self.jobs is None else self.jobs, 1, 256),
            ("--batch", self.batch, 1, 65_536),
        ):
            if not least <= value <= most:
                raise SetupError(f"{flag} {value} is out of range; give {least} to {most:,}")
