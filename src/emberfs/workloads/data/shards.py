"""The files of a dataset: kept open, and known to be those that it was made from."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emberfs import Client, File, RangeError
from emberfs.workloads.data.errors import DatasetError, truncated
from emberfs.workloads.data.finding import Found

Numbers = NDArray[np.int64]

MAX_OPEN_FILES = 16_384
_OPENING_THREADS = 16


class Shard(NamedTuple):
    name: str
    inode: int
    size_bytes: int
    modified_nanoseconds: int
    changed_nanoseconds: int

    @classmethod
    def of(cls, name: str, status: os.stat_result) -> "Shard":
        return cls(name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def confirm(self, file: File) -> None:
        """Ignores ctime, so that a chmod does not end a training run."""
        now = Shard.of(self.name, file.stat())
        if now.inode == self.inode and now.size_bytes < self.size_bytes:
            raise truncated(self.name, now.size_bytes, f"it had {self.size_bytes} bytes, and ends")
        if now._replace(changed_nanoseconds=self.changed_nanoseconds) != self:
            raise DatasetError(
                f"{self.name!r} has changed since the dataset was made; make the dataset again"
            )


class Shards:
    """Holds no lock, which a fork could leave taken. A file closes with its last reference."""

    def __init__(self, fs: Client, found: Sequence[Found]) -> None:
        self.fs = fs
        self.all = [Shard.of(name, status) for name, status in found]
        self._open: OrderedDict[int, File] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    def read(self, numbers: Numbers, offsets: Numbers, lengths: Numbers) -> list[bytes]:
        """Range i is of shard numbers[i]."""
        with self._files(numbers) as (files, which):
            return self.fs.read_ranges(files, offsets, lengths, which=which)

    def readinto(
        self, out: NDArray[Any], numbers: Numbers, offsets: Numbers, lengths: Numbers | int
    ) -> None:
        with self._files(numbers) as (files, which):
            self.fs.readinto_ranges(out, files, offsets, lengths, which=which)

    def close(self) -> None:
        self._open = OrderedDict()

    @contextmanager
    def _files(self, numbers: Numbers) -> Iterator[tuple[list[File], Numbers]]:
        distinct, which = np.unique(numbers, return_inverse=True)
        used: list[int] = distinct.tolist()
        held = {number: file for number in used if (file := self._open.get(number)) is not None}
        missing = [number for number in used if number not in held]
        if len(missing) > _OPENING_THREADS:
            with ThreadPoolExecutor(_OPENING_THREADS) as pool:
                held.update(zip(missing, pool.map(self._opened, missing), strict=True))
        else:
            held.update(zip(missing, map(self._opened, missing), strict=True))
        try:
            yield [held[number] for number in used], which
        except RangeError:
            for number, file in held.items():
                self.all[number].confirm(file)
            raise

    def _opened(self, number: int) -> File:
        shard, kept = self.all[number], self._open
        file = self.fs.open(shard.name, "rb")
        shard.confirm(file)
        kept[number] = file
        if len(kept) > MAX_OPEN_FILES:
            # The oldest: under a shuffle, recent use says nothing about the next.
            kept.popitem(last=False)
        return file
