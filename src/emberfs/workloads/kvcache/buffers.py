"""The caller's memory, as runs of whole blocks."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


class Blocks:
    """One buffer with blocks back to back, or a list with a buffer for each."""

    def __init__(self, memory: Any, block_bytes: int, *, writable: bool) -> None:
        self.block_bytes = block_bytes
        self.contiguous = not isinstance(memory, list | tuple)
        self._views = [_view(each) for each in ([memory] if self.contiguous else memory)]
        for view in self._views:
            if writable and view.readonly:
                raise TypeError("cannot read blocks into read-only memory; pass a writable buffer")
            if len(view) % block_bytes or not (self.contiguous or len(view) == block_bytes):
                need = "a whole number of blocks" if self.contiguous else "one block in each"
                raise ValueError(
                    f"a buffer has {len(view)} bytes but a block has {block_bytes}; give {need}"
                )
        self.count = sum(map(len, self._views)) // block_bytes

    def run(self, first: int, end: int) -> memoryview:
        """Only contiguous memory has runs of more than one block."""
        if self.contiguous:
            return self._views[0][first * self.block_bytes : end * self.block_bytes]
        return self._views[first]


def spans(count: int, step: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + step, count)) for first in range(0, count, step))


def _view(memory: Any) -> memoryview:
    if (torch := sys.modules.get("torch")) and isinstance(memory, torch.Tensor):
        if memory.device.type != "cpu" or not memory.is_contiguous():
            raise ValueError("a tensor is off the CPU or has gaps; pass a contiguous CPU tensor")
        # As bytes first, since NumPy lacks types such as bfloat16.
        memory = memory.detach().reshape(-1).view(torch.uint8).numpy()
    if isinstance(memory, np.ndarray) and memory.flags.c_contiguous:
        memory = memory.reshape(-1).view(np.uint8)
    view = memoryview(memory)
    if not view.c_contiguous:
        raise ValueError("the buffer has gaps or is transposed; pass a C-contiguous one")
    return view.cast("B") if view.nbytes else memoryview(bytearray())
