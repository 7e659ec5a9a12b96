"""What protocol code is handed instead of reaching for it, so that it also runs simulated.

Timers come from the running event loop, which the simulator supplies as well.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from emberfs.runtime.tcp import TcpNetwork


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds. Leases use this, since the loop's own time is cached and so can be stale."""

    def wall_ns(self) -> int:
        """For time stamps and the expiry of credentials, never for the safety of data."""


class Listener(Protocol):
    @property
    def address(self) -> str:
        """HOST:PORT as bound."""

    def close(self) -> None: ...


class Network(Protocol):
    """Byte streams between HOST:PORT addresses."""

    encrypted: bool

    async def connect(self, address: str, protocol: asyncio.BufferedProtocol) -> None: ...

    async def listen(
        self, address: str, accept: Callable[[], asyncio.BufferedProtocol]
    ) -> Listener: ...


class SystemClock:
    def monotonic(self) -> float:
        # Unlike CLOCK_MONOTONIC it runs on through a suspend, as the lease's grantor does.
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def wall_ns(self) -> int:
        return time.time_ns()


@dataclass(frozen=True, slots=True)
class Runtime:
    """The default is the real world. A forked child needs a new one, for its randomness."""

    clock: Clock = field(default_factory=SystemClock)
    network: Network = field(default_factory=TcpNetwork)
    random: Random = field(default_factory=Random)
