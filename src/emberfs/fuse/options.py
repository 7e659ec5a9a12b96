"""What a user may choose about a mount."""

from dataclasses import dataclass

from emberfs.address import split_address
from emberfs.errors import SetupError

MAX_CACHE_SECONDS = 86400
KERNEL_FLAGS = ("noexec", "sync", "dirsync")
"""Generic mount options that the kernel carries out by itself."""


@dataclass(frozen=True, slots=True)
class MountOptions:
    cache_seconds: float = 0.0
    """How long the kernel may trust a name, or its absence, without asking the cluster."""
    allow_other: bool = False
    read_only: bool = False
    kernel_flags: tuple[str, ...] = ()
    source: str = "emberfs"
    """What the mount table shows. By it, `mount -a` knows what is mounted already."""
    metrics: str = ""
    """HOST:PORT on which to serve them, if any."""

    def __post_init__(self) -> None:
        if self.metrics:
            split_address(self.metrics)
        if not 0 <= self.cache_seconds <= MAX_CACHE_SECONDS:
            raise SetupError(
                f"names cannot be cached for {self.cache_seconds} seconds;"
                f" give --cache-seconds a number from 0 to {MAX_CACHE_SECONDS}"
            )
