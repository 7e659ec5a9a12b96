"""Rectangular parts of a row-major array, and the byte ranges that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 4096
"""Storage reads and checks no less than this, so rows up to this size are not worth cutting."""


@dataclass(frozen=True)
class Box:
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return prod(self.sizes)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that picks this box from an array of `outer`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, size, origin in zip(self.starts, self.sizes, outer.starts, strict=True)
        )

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.starts, other.starts))
        ends = map(min, self._ends(), other._ends())
        return Box(starts, tuple(max(end - at, 0) for at, end in zip(starts, ends, strict=True)))

    def slabs(self, most_elements: int) -> Iterator["Box"]:
        """Covers the box in row-major order."""
        if self.volume <= most_elements:
            if self.volume:
                yield self
            return
        cut = next(d for d in range(len(self.sizes)) if prod(self.sizes[d + 1 :]) <= most_elements)
        inner_starts, inner_sizes = self.starts[cut + 1 :], self.sizes[cut + 1 :]
        rows, ends = most_elements // prod(inner_sizes), self._ends()
        for outer in product(*map(range, self.starts[:cut], ends[:cut])):
            for start in range(self.starts[cut], ends[cut], rows):
                sizes = (*[1] * cut, min(rows, ends[cut] - start), *inner_sizes)
                yield Box((*outer, start, *inner_starts), sizes)

    def widened(self, shape: Sequence[int], element_bytes: int) -> "Box":
        """With short rows taken whole."""
        for first in range(1, len(shape)):
            if prod(shape[first:]) * element_bytes <= BLOCK_BYTES:
                starts = (*self.starts[:first], *[0] * len(shape[first:]))
                return Box(starts, (*self.sizes[:first], *shape[first:]))
        return self

    def run_elements(self, shape: Sequence[int]) -> int:
        """How many of its elements follow one another in the array."""
        return prod(self.sizes[self._run_dimension(shape) :])

    def run_starts(self, shape: Sequence[int]) -> NDArray[np.int64]:
        """In elements from the start of the array."""
        strides = [prod(shape[d + 1 :]) for d in range(len(shape))]
        starts = np.array([sum(map(int.__mul__, self.starts, strides))], np.int64)
        for d in range(self._run_dimension(shape)):
            starts = np.add.outer(starts, np.arange(self.sizes[d]) * strides[d]).reshape(-1)
        return starts

    def _run_dimension(self, shape: Sequence[int]) -> int:
        return max((d for d, size in enumerate(shape) if self.sizes[d] != size), default=0)

    def _ends(self) -> tuple[int, ...]:
        return tuple(map(int.__add__, self.starts, self.sizes))
