"""Which replica to read from."""

import numpy as np
from numpy.typing import NDArray

from emberfs.chains import _batches
from emberfs.chains.router import Router
from emberfs.chains.table import Table
from emberfs.chunk import MAX_REPLICAS
from emberfs.runtime import Runtime

SUSPECT_SECONDS = 3.0
"""How long an address that failed is asked only as a last resort."""


class Replicas:
    """Spreads reads over serving replicas.

    One client always takes a chunk from the same replica, which suits that replica's cache. The
    salt sends other clients elsewhere, so all replicas share a hot chunk.
    """

    def __init__(self, runtime: Runtime, router: Router) -> None:
        self._clock = runtime.clock
        self._router = router
        self._salt = runtime.random.getrandbits(32)
        self._suspects: dict[str, float] = {}
        self._table: Table | None = None
        self._addresses: list[str] = []
        self._rows: list[list[int]] = []
        self._choices = np.zeros((0, 1), np.int32)

    def suspect(self, address: str) -> None:
        if address not in self._suspects:
            self._table = None
        self._suspects[address] = self._clock.monotonic() + SUSPECT_SECONDS

    def suspected(self, address: str) -> bool:
        return address in self._suspects

    def for_chunk(self, chain: int, content: int, index: int) -> str | None:
        self._update()
        if chain >= len(self._rows) or not (row := self._rows[chain]):
            return None
        return self._addresses[row[_batches.turn(content, index, self._salt) % len(row)]]

    def for_ranges(self, ranges: NDArray[np.void]) -> tuple[NDArray[np.int32], list[str]]:
        """For each range an index into the addresses, or -1 if no replica can be relied on."""
        self._update()
        return _batches.choose(ranges.view(np.uint8), self._choices, self._salt), self._addresses

    def in_retry_order(self, chain: int, heard: str | None = None) -> list[str]:
        """The tail first, since it is the first to know that an update is committed.

        The one that has been `heard` comes after the others, and only suspects after it.
        """
        self._update()
        table = self._router.table
        route = table.routes.get(chain)
        serving = [table.addresses[disk] for disk in reversed(route.serving)] if route else []
        return sorted(serving, key=lambda address: (address in self._suspects, address == heard))

    def _update(self) -> None:
        if self._suspects:
            now = self._clock.monotonic()
            for address in [a for a, until in self._suspects.items() if until < now]:
                del self._suspects[address]
                self._table = None
        table = self._router.table
        if table is self._table:
            return
        self._table = table
        usable = {d: a for d, a in sorted(table.addresses.items()) if a not in self._suspects}
        slots = {disk: slot for slot, disk in enumerate(usable)}
        self._addresses = list(usable.values())
        self._rows = [[] for _ in range(max(table.routes, default=0) + 1)]
        self._choices = np.zeros((len(self._rows), MAX_REPLICAS + 2), np.int32)
        for chain, route in table.routes.items():
            row = self._rows[chain] = [slots[disk] for disk in route.serving if disk in slots]
            self._choices[chain, : len(row) + 1] = [len(row), *row]
