"""Which replica to read from."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from emberfs.chains import _batches
from emberfs.chains.router import Router
from emberfs.chains.table import Table
from emberfs.chunk import MAX_REPLICAS
from emberfs.proto.manager_pb2 import Routing
from emberfs.runtime import Runtime

SUSPECT_SECONDS = 3.0
"""How long an address that failed is asked only as a last resort."""
_MOST_SERVING = MAX_REPLICAS + 1
"""At the end of a move."""


class Replicas:
    """Spreads reads over serving replicas.

    One client always takes a chunk from the same replica, which suits that replica's cache. The
    salt sends other clients elsewhere, so all replicas share a hot chunk. Large reads give way to
    `least_busy`, or the disk that has the most of a file's replicas would set the pace.
    """

    def __init__(self, runtime: Runtime, router: Router) -> None:
        self.unanswered: Counter[str] = Counter()
        """Requests, by address."""
        self._clock = runtime.clock
        self._router = router
        self._salt = runtime.random.getrandbits(32)
        self._suspects: dict[str, float] = {}
        self._doubted: set[str] = set()
        """Addresses whose rows have to be made again."""
        self._table = Table(Routing())
        self._slots: dict[str, int] = {}
        self._addresses: list[str] = []
        self._rows: list[list[int]] = []
        self._choices = np.zeros((0, _MOST_SERVING + 1), np.int32)
        self._listed = np.zeros((0, _MOST_SERVING), np.int32)
        """As the rows, but with the suspects."""

    def suspect(self, address: str) -> None:
        if address not in self._suspects:
            self._doubted.add(address)
        self._suspects[address] = self._clock.monotonic() + SUSPECT_SECONDS

    def suspected(self, address: str) -> bool:
        return address in self._suspects

    def for_chunk(
        self, chain: int, content: int, index: int, preferred: Collection[str] = ()
    ) -> str | None:
        self._update()
        if chain >= len(self._rows) or not (row := self._rows[chain]):
            return None
        if preferred:
            for slot in row:
                if (address := self._addresses[slot]) in preferred:
                    return address
        return self._addresses[row[_batches.turn(content, index, self._salt) % len(row)]]

    def least_busy(self, chain: int, usual: str) -> str:
        best, unanswered = usual, self.unanswered
        if unanswered[usual]:
            for slot in self._rows[chain]:
                if unanswered[address := self._addresses[slot]] < unanswered[best]:
                    best = address
        return best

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
                self._doubted.add(address)
        table, old = self._router.table, self._table
        if table is old and not self._doubted:
            return
        # Only the rows that have changed: a large cluster has tens of thousands.
        stale: set[int] = set()
        if table is not old:
            self._table = table
            stale = {c for c, route in table.routes.items() if old.routes.get(c) is not route}
            self._doubted |= {a for d, a in old.addresses.items() if table.addresses.get(d) != a}
            if (missing := max(stale, default=0) + 1 - len(self._rows)) > 0:
                self._rows += [[]] * missing
                self._choices = np.pad(self._choices, ((0, missing), (0, 0)))
                self._listed = np.pad(self._listed, ((0, missing), (0, 0)), constant_values=-1)
        if slots := [self._slots[address] for address in self._doubted if address in self._slots]:
            stale.update(np.flatnonzero(np.isin(self._listed, slots).any(axis=1)).tolist())
        self._doubted = set()
        for chain in sorted(stale):
            self._fill(chain)

    def _fill(self, chain: int) -> None:
        table = self._table
        serving = table.routes[chain].serving if chain in table.routes else ()
        listed = [self._slot(table.addresses[disk]) for disk in serving]
        row = self._rows[chain] = [s for s in listed if self._addresses[s] not in self._suspects]
        self._listed[chain] = listed + [-1] * (_MOST_SERVING - len(listed))
        self._choices[chain, : len(row) + 1] = [len(row), *row]

    def _slot(self, address: str) -> int:
        """Never reused, since reads under way hold some."""
        if address not in self._slots:
            self._slots[address] = len(self._addresses)
            self._addresses.append(address)
        return self._slots[address]
