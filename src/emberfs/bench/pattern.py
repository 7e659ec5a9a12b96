"""Data that can be checked anywhere without keeping a copy.

A block is one table of random words times a key that is hashed from the block's number, so no two
blocks are alike and nothing compresses. A weighted sum checks a block in one pass over memory,
twice as fast as making it again to compare. The weights are odd, hence invertible modulo 2**64:
a change within one word always changes the sum.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 4096

_WORDS = BLOCK_BYTES // 8

Numbers = NDArray[np.int64]


class WrongDataError(Exception):
    """A read returned something other than what was written."""


class Pattern:
    """An endless sequence of numbered blocks, different for each seed."""

    def __init__(self, seed: int) -> None:
        words = np.random.default_rng(seed).integers(2**64, size=2 * _WORDS + 1, dtype=np.uint64)
        self._salt = words[-1]
        self._table = words[:_WORDS]
        self._weights = words[_WORDS:-1] | np.uint64(1)
        # An odd sum times an odd key is never zero, and differs whenever the keys do.
        self._table[0] ^= ~(self._table @ self._weights) & np.uint64(1)
        self._sum = self._table @ self._weights

    def fill(self, out: memoryview, numbers: Numbers) -> None:
        """Put the blocks with these numbers into `out`, back to back."""
        np.multiply(self._keys(numbers)[:, None], self._table, out=_rows(out))

    def verify(self, data: memoryview, numbers: Numbers, name: str, every: int = 1) -> None:
        """Raise unless `data` is the blocks with these numbers, looking at one in `every`."""
        expected_bytes = len(numbers) * BLOCK_BYTES
        if data.nbytes != expected_bytes:
            raise WrongDataError(f"{name} gave {data.nbytes} bytes instead of {expected_bytes}")
        numbers = numbers[::every]
        sums = np.einsum("ij,j->i", _rows(data)[::every], self._weights)
        wrong = sums != self._keys(numbers) * self._sum
        if wrong.any():
            offset = int(numbers[wrong.argmax()]) * BLOCK_BYTES
            raise WrongDataError(f"{name} gave wrong data in the 4 KiB at offset {offset}")

    def _keys(self, numbers: Numbers) -> NDArray[np.uint64]:
        keys: NDArray[np.uint64] = numbers.astype(np.uint64) + self._salt
        for _ in range(2):
            keys *= np.uint64(0x9E3779B97F4A7C15)
            keys ^= keys >> np.uint64(32)
        return keys | np.uint64(1)


def block_numbers(offset: int, size_bytes: int) -> Numbers:
    """The blocks that make up a range of a file."""
    return np.arange(offset // BLOCK_BYTES, (offset + size_bytes) // BLOCK_BYTES, dtype=np.int64)


def _rows(data: memoryview) -> NDArray[np.uint64]:
    return np.frombuffer(data, dtype=np.uint64).reshape(-1, _WORDS)
