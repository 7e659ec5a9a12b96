"""What a user may choose about a mount."""

import math
from dataclasses import dataclass

from emberfs.errors import SetupError


@dataclass(frozen=True, slots=True)
class MountOptions:
    cache_seconds: float = 0.0
    """How long the kernel may trust a name, or its absence, without asking the cluster."""
    allow_other: bool = False
    read_only: bool = False

    def __post_init__(self) -> None:
        if not (math.isfinite(self.cache_seconds) and self.cache_seconds >= 0):
            raise SetupError(
                f"names cannot be cached for {self.cache_seconds} seconds;"
                " give --cache-seconds a number from 0 up"
            )
