"""A keyed permutation of range(size). Frozen: saved sampler states depend on every detail."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

MAX_SIZE = 1 << 62
# A Feistel network mixes badly when its halves are tiny, and sorting so few costs nothing.
_MAX_SORTED_SIZE = 4096


class Permutation:
    def __init__(self, size: int, seed: int, epoch: int) -> None:
        digest = hashlib.sha512(f"emberfs shuffle 1 {size} {seed} {epoch}".encode()).digest()
        self._round_keys = np.frombuffer(digest, "<u8")
        self._size = size
        self._rows = math.isqrt(size) + 1
        self._columns = -(-size // self._rows)

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._size <= _MAX_SORTED_SIZE:
            draws = _mixed(np.arange(self._size, dtype=np.uint64) + self._round_keys[0])
            return _mixed(draws ^ self._round_keys[1]).argsort().astype(np.int64)[positions]
        values = self._shuffle_grid(positions.astype(np.uint64))
        # The grid has a few cells too many. Following a cycle out of them keeps this one-to-one.
        while len(outside := np.flatnonzero(values >= np.uint64(self._size))):
            values[outside] = self._shuffle_grid(values[outside])
        return values.astype(np.int64)

    def _shuffle_grid(self, cells: Words) -> Words:
        """A Feistel network that adds modulo the sides, so that these need not be powers of two."""
        side, other_side = np.uint64(self._rows), np.uint64(self._columns)
        left, right = np.divmod(cells, other_side)
        for key in self._round_keys:
            left, right = right, (left + _mixed(right + key) % side) % side
            side, other_side = other_side, side
        shuffled: Words = left * other_side + right
        return shuffled


def _mixed(words: Words) -> Words:
    """SplitMix64's output function, which is one-to-one."""
    words = words * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
