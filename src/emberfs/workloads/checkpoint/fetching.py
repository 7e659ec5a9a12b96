"""Parts of stored tensors, read into tensors: large ones in place, and the rest in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from emberfs import Client, File
from emberfs.workloads.checkpoint.boxes import Box
from emberfs.workloads.checkpoint.checks import CheckpointError
from emberfs.workloads.checkpoint.tensors import (
    PIECE_BYTES,
    Tensor,
    bytes_view,
    copy_values,
    is_plain_memory,
)
from emberfs.workloads.checkpoint.workers import Workers

IN_PLACE_BYTES = 256 << 10
"""Below this, a call of its own costs more than a copy."""
MAX_RANGES = 1 << 16
"""In one call."""


@dataclass(frozen=True)
class Shard:
    """A stored row-major array."""

    name: str
    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class _Piece:
    shard: Shard
    box: Box
    """What is read. It may be wider than `wanted`."""
    wanted: Box
    target: Tensor
    offsets: NDArray[np.int64]
    range_bytes: int

    @property
    def size_bytes(self) -> int:
        return len(self.offsets) * self.range_bytes


class Fetcher:
    def __init__(self, fs: Client, workers: Workers) -> None:
        self._fs = fs
        self._workers = workers
        self._batch: list[_Piece] = []
        self._batch_bytes = 0
        self._batch_ranges = 0

    def add(self, shard: Shard, wanted: Box, target: Tensor) -> None:
        """The target is filled by the time that `drain` returns."""
        for piece in _pieces(shard, wanted, target):
            as_stored = piece.box == piece.wanted and target.dtype == shard.dtype
            if as_stored and piece.size_bytes >= IN_PLACE_BYTES and is_plain_memory(piece.target):
                self._workers.submit(partial(_read_in_place, piece))
                continue
            if (
                self._batch_bytes + piece.size_bytes > PIECE_BYTES
                or self._batch_ranges + len(piece.offsets) > MAX_RANGES
            ):
                self._send_batch()
            self._batch.append(piece)
            self._batch_bytes += piece.size_bytes
            self._batch_ranges += len(piece.offsets)

    def drain(self) -> None:
        self._send_batch()
        self._workers.drain()

    def _send_batch(self) -> None:
        if self._batch:
            self._workers.submit(partial(self._read_staged, self._batch))
        self._batch, self._batch_bytes, self._batch_ranges = [], 0, 0

    def _read_staged(self, pieces: list[_Piece]) -> None:
        # The widest elements first, so that each piece is aligned though none is padded.
        pieces.sort(key=lambda piece: -piece.shard.dtype.itemsize)
        counts = [len(piece.offsets) for piece in pieces]
        sizes = [piece.size_bytes for piece in pieces]
        staged = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        with naming([piece.shard.name for piece in pieces]):
            self._fs.readinto_ranges(
                staged,
                [piece.shard.file for piece in pieces],
                np.concatenate([piece.offsets for piece in pieces]),
                np.repeat([piece.range_bytes for piece in pieces], counts),
                which=np.repeat(np.arange(len(pieces)), counts),
            )
        # The caller's mode does not reach this thread, and only this one may write to any tensor.
        with torch.inference_mode():
            for piece, data in zip(pieces, staged.split(sizes), strict=True):
                values = data.view(piece.shard.dtype).view(piece.box.sizes)
                with naming([piece.shard.name]):
                    copy_values(piece.target, values[piece.wanted.within(piece.box)])


@contextmanager
def naming(names: Sequence[str]) -> Iterator[None]:
    """Says which items a failure concerns."""
    try:
        yield
    except Exception as error:
        others = len(set(names)) - 1
        which = repr(names[0]) + (f" and {others} more in its batch" if others else "")
        raise CheckpointError(f"{which} cannot be loaded: {error}") from error


def _pieces(shard: Shard, wanted: Box, target: Tensor) -> Iterator[_Piece]:
    if not wanted.volume:
        return
    element_bytes = shard.dtype.itemsize
    wide = wanted.widened(shard.shape, element_bytes)
    most_elements = min(PIECE_BYTES // element_bytes, MAX_RANGES * wide.run_elements(shard.shape))
    for box in wide.slabs(most_elements):
        part = box.overlap(wanted)
        offsets = shard.offset + box.run_starts(shard.shape) * element_bytes
        range_bytes = box.run_elements(shard.shape) * element_bytes
        yield _Piece(shard, box, part, target[part.within(wanted)], offsets, range_bytes)


def _read_in_place(piece: _Piece) -> None:
    with naming([piece.shard.name]):
        piece.shard.file.readinto_ranges(bytes_view(piece.target), piece.offsets, piece.range_bytes)
