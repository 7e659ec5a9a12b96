"""How much memory a process registers."""

import resource
from contextlib import suppress
from pathlib import Path

SLOT_BYTES = 128 << 10
PROBE_BYTES = 16 << 10
"""Several packets, so that it shows a path whose MTU is too small."""
MAX_WINDOW_SLOTS = 16
"""A caller's, for one connection. Also the depth of the server's send queue."""
MAX_STAGING_SLOTS = 256
"""A server's, for all connections."""
MAX_POOLED_BYTES = 1 << 30
"""Windows and staging together."""
FULL_MEMLOCK_BYTES = 128 << 20
"""Under a lower limit, the pools are smaller."""
MEMLOCK_REMEDY = (
    "raise it with `ulimit -l`, LimitMEMLOCK=infinity in systemd or --ulimit memlock=-1 in Docker"
)

_CAP_IPC_LOCK = 14


def memlock_bytes() -> int | None:
    """None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    with suppress(OSError, IndexError):
        capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
        if int(capabilities, 16) >> _CAP_IPC_LOCK & 1:
            return None
    return limit


def window_slots() -> int:
    return _share(MAX_WINDOW_SLOTS)


def staging_slots() -> int:
    return _share(MAX_STAGING_SLOTS)


def _share(most_slots: int) -> int:
    limit = memlock_bytes()
    if limit is None:
        return most_slots
    return max(1, min(most_slots, most_slots * limit // FULL_MEMLOCK_BYTES))
