"""Batched range reads of open files. No step here does Python work for each range."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberfs.chains import _batches
from emberfs.chains.reads import UnreadableError
from emberfs.client.api.arguments import Name, Naming
from emberfs.client.context import Context
from emberfs.client.failures import os_error
from emberfs.client.handle import Handle
from emberfs.client.open_inode import OpenInode, SessionEndedError
from emberfs.errors import RpcError, StaleEpochError
from emberfs.proto.common_pb2 import Content
from emberfs.runtime.buffers import allocate, empty_bytes
from emberfs.runtime.tasks import all_of

Numbers: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Column: TypeAlias = NDArray[np.int64]

STAGING_BYTES = 16 << 20
"""How much of a batch waits at a time to be cut into `bytes`."""


class RangeError(OSError, ValueError):
    """A range of a batch does not lie within its file. The errno is EINVAL."""


@dataclass(frozen=True, slots=True)
class Ranges:
    """Range i is of file which[i], or of the only file."""

    which: Column | None
    offsets: Column
    lengths: Column

    @classmethod
    def parse(
        cls, offsets: Numbers, lengths: Numbers | int, which: Numbers | None = None
    ) -> "Ranges":
        """Copies them, so that what was checked is what is read."""
        starts = _column(offsets, "offsets")
        given = np.asarray(lengths)
        sizes = _column(given if given.ndim else given.repeat(len(starts)), "lengths", len(starts))
        return cls(None if which is None else _column(which, "files", len(starts)), starts, sizes)

    def __getitem__(self, part: slice) -> "Ranges":
        which = None if self.which is None else self.which[part]
        return Ranges(which, self.offsets[part], self.lengths[part])


def _column(numbers: Numbers, what: str, count: int | None = None) -> Column:
    array = np.asarray(numbers)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{what} must be a flat sequence or array of 64-bit integers")
    if count is not None and len(array) != count:
        raise ValueError(f"there are {count} offsets but {len(array)} {what}; give one for each")
    return array.astype(np.int64)


class Batch(ABC):
    """Ranges of files that all belong to one Core."""

    def __init__(self, context: Context, names: Sequence[Name], ranges: Ranges) -> None:
        self._context = context
        self._names = names
        self._ranges = ranges

    async def readinto(self, out: memoryview) -> int:
        total = await self._check()
        if total > len(out):
            raise ValueError(f"the ranges take {total} bytes, but the buffer has only {len(out)}")
        await self._fill(self._ranges, out[:total])
        return total

    async def read(self) -> list[bytes]:
        await self._check()
        ends = self._ranges.lengths.cumsum()
        pieces: list[bytes] = []
        while (first := len(pieces)) < len(ends):
            start = int(ends[first - 1]) if first else 0
            stop = max(int(ends.searchsorted(start + STAGING_BYTES, "right")), first + 1)
            part, size = self._ranges[first:stop], int(ends[stop - 1]) - start
            if stop == first + 1:
                data, view = empty_bytes(size)
                await self._fill(part, view)
                pieces.append(data)
            else:
                view = allocate(size)
                await self._fill(part, view)
                pieces += _batches.pieces(view, part.lengths)
        return pieces

    @abstractmethod
    async def _sizes(self, *, refresh: bool) -> list[int]: ...

    @abstractmethod
    def _contents(self) -> Sequence[Content]: ...

    @abstractmethod
    async def _vouch(self, *, holes: bool) -> None:
        """Raises unless what was just read is the files' data."""

    @abstractmethod
    def _allow_retry(self) -> None:
        """Raises unless `_sizes` can catch up with a truncate, or with the end of the session."""

    async def _check(self, *, refresh: bool = False) -> int:
        """The total length, once every range is known to lie within its file."""
        ranges = self._ranges
        sizes = np.array(await self._sizes(refresh=refresh), np.int64)
        bad, total = _batches.measure(sizes, ranges.which, ranges.offsets, ranges.lengths)
        if bad < 0:
            return total
        if not refresh:
            return await self._check(refresh=True)
        file = 0 if ranges.which is None else ranges.which[bad]
        offset, length = ranges.offsets[bad], ranges.lengths[bad]
        fault = f"ends past the end of the file, at {sizes[file]}"
        if min(offset, length) < 0:
            fault = "is negative"
        message = f"range {bad} (offset {offset}, length {length}) {fault}"
        raise RangeError(errno.EINVAL, message, self._names[file])

    async def _fill(self, ranges: Ranges, out: memoryview) -> None:
        context = self._context
        deadline = context.clock.monotonic() + context.timeout_seconds
        while True:
            try:
                holes = await context.chunks.read(
                    self._contents(), ranges.which, ranges.offsets, ranges.lengths, out
                )
                return await self._vouch(holes=holes)
            except (StaleEpochError, SessionEndedError) as error:
                self._allow_retry()
                if context.clock.monotonic() > deadline:
                    raise self._failure(error, ranges) from None
            except RpcError as error:
                raise self._failure(error, ranges) from None
            await self._check(refresh=True)

    def _failure(self, error: Exception, ranges: Ranges) -> OSError:
        """Names the file that failed, as far as that is known."""
        failed = os_error(error)
        if isinstance(error, UnreadableError):
            ids = [content.id for content in self._contents()]
            failed.filename = self._names[ids.index(error.content)]
        else:
            failed.filename = self._names[0 if ranges.which is None else ranges.which[0]]
        return failed


class HandleBatch(Batch):
    def __init__(
        self, context: Context, names: Sequence[Name], ranges: Ranges, handles: Sequence[Handle]
    ) -> None:
        super().__init__(context, names, ranges)
        self._handles = handles
        self._files: list[OpenInode] = []

    async def _sizes(self, *, refresh: bool) -> list[int]:
        self._files = []
        for handle, name in zip(self._handles, self._names, strict=True):
            with Naming(name):
                self._files.append(shared := await handle.usable())
                if shared.pipeline.busy:
                    await shared.pipeline.drain()
                    await handle.usable()  # Raises if one of those writes failed.
        if refresh:
            await all_of(*map(self._refresh, self._files, self._names))
        return [shared.size for shared in self._files]

    async def _refresh(self, shared: OpenInode, name: Name) -> None:
        with Naming(name):
            await shared.record.refresh()

    def _contents(self) -> Sequence[Content]:
        return [shared.record.inode.content for shared in self._files]

    async def _vouch(self, *, holes: bool) -> None:
        if holes or self._context.locks:
            for handle, shared, name in zip(self._handles, self._files, self._names, strict=True):
                with Naming(name):
                    if holes:
                        await shared.confirm_holes()
                    if handle.locked:
                        await handle.usable()  # If the lock was lost, these are another's bytes.

    def _allow_retry(self) -> None:
        pass
