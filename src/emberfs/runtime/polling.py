"""Keeps the event loop awake between small requests that follow each other closely.

Waking an idle core can take longer than answering such a request, above all in a virtual machine.
"""

import asyncio
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from emberfs.errors import SetupError

VARIABLE = "EMBERFS_BUSY_POLL"
SMALL_BYTES = 32 << 10
"""A request that moves more keeps the cores busy by itself."""
WINDOW_SECONDS = 0.001
MAX_SKIPPED = 64
_MEMBERSHIP = re.compile(r"^\d+:([^:\n]*):/+(.*)$", re.MULTILINE)
_CHOICES = {"": True, "on": True, "1": True, "off": False, "0": False}


class Poller:
    """Polls for a window after each request. Each window in a row that brings no other request
    doubles the number that are skipped, so sparse traffic costs next to nothing."""

    def __init__(
        self, crowded: Callable[[], bool], now: Callable[[], float] = time.monotonic
    ) -> None:
        self._crowded = crowded
        self._now = now
        self._loop = asyncio.get_running_loop()
        self._until: float | None = None
        self._polled = False
        self._to_skip = 0
        self._penalty = 0

    def expect_more(self) -> None:
        if self._until is not None:
            if self._polled:  # Or it came with the first, and gained nothing.
                self._penalty = 0
        elif self._to_skip:
            self._to_skip -= 1
            return
        else:
            self._polled = False
            self._loop.call_soon(self._poll)
        self._until = self._now() + WINDOW_SECONDS

    def _poll(self) -> None:
        """With a callback ready, the loop looks at its sockets without sleeping."""
        if self._now() < (self._until or 0) and not self._crowded():
            self._polled = True
            os.sched_yield()
            self._loop.call_soon(self._poll)
        else:
            self._until, self._to_skip = None, self._penalty
            self._penalty = min(2 * self._penalty + 1, MAX_SKIPPED)


def wanted() -> bool:
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() not in _CHOICES:
        raise SetupError(f"{VARIABLE} is {text!r}; set it to on or off, or unset it")
    return _CHOICES[text.lower()]


@contextmanager
def polling() -> Iterator[Callable[[], None]]:
    """Gives the call to make at each small request. It does nothing unless cores can be spare."""
    cores = len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        load = None
        if wanted() and cores > 1 and not has_quota(Path("/")):
            with suppress(OSError):
                load = stack.enter_context(Path("/proc/loadavg").open("rb", buffering=0))
        if load is None:
            yield lambda: None
            return

        def crowded() -> bool:
            try:
                runnable = int(os.pread(load.fileno(), 128, 0).split()[3].partition(b"/")[0])
            except (OSError, ValueError, IndexError):  # Closed by now, or masked in a container.
                return True
            # The one more is the caller, as it wakes beside a mount and a server that both poll.
            return runnable > cores + 1

        yield Poller(crowded).expect_more


def has_quota(root: Path) -> bool:
    """Under a cgroup's limit of CPU time, polling would use up what the work needs."""
    groups = root / "sys/fs/cgroup"
    for controllers, group in _MEMBERSHIP.findall(_text(root / "proc/self/cgroup")):
        for each in (Path(group), *Path(group).parents):
            if not controllers:
                limit = _text(groups / each / "cpu.max")
            elif "cpu" in controllers.split(","):
                limit = _text(groups / "cpu" / each / "cpu.cfs_quota_us")
            else:
                break
            if limit[:1].isdigit():
                return True
    return False


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
