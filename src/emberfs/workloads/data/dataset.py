"""What all the datasets share."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.shards import Numbers, Shards

Transform: TypeAlias = Callable[[Any], Any] | None


class Dataset(ABC):
    """PyTorch's protocol for map-style datasets, which needs no class of PyTorch's."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, indexes: Numbers) -> Any:
        """A sequence of samples, from one batched read."""

    def __getitem__(self, index: int) -> Any:
        return self._samples([operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int] | Numbers) -> Any:
        # A loader prefers this method, and would silently bypass a subclass's own __getitem__.
        if type(self).__getitem__ is not Dataset.__getitem__ and (
            type(self).__getitems__ is Dataset.__getitems__
        ):
            return [self[int(index)] for index in indexes]
        return self._samples(indexes)

    def _samples(self, indexes: Sequence[int] | Numbers) -> Any:
        samples = self._read(self._checked(indexes))
        return samples if self.transform is None else list(map(self.transform, samples))

    def _checked(self, indexes: Sequence[int] | Numbers) -> Numbers:
        given, size = np.asarray(indexes), len(self)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError("indexes must be a flat sequence of 64-bit integers")
        if len(outside := given[(given < -size) | (given >= size)]):
            raise IndexError(f"index {outside[0]} is outside the dataset's {size} samples")
        numbers = given.astype(np.int64)
        return np.where(numbers < 0, numbers + size, numbers)


class ShardedDataset(Dataset):
    """Samples numbered through one file after another."""

    def __init__(self, shards: Shards, counts: Sequence[int], transform: Transform) -> None:
        super().__init__(transform)
        self._shards = shards
        self._firsts: Numbers = np.cumsum([0, *counts], dtype=np.int64)
        # A loop that asks for epoch after epoch would never end.
        if not self._firsts[-1]:
            others = f" or the {len(counts) - 1} other files" if len(counts) > 1 else ""
            raise DatasetError(
                f"there is no whole sample in {shards.all[0].name!r}{others}; check the paths, "
                "and that the files were written in full"
            )

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self)} samples in {len(self._shards.all)} files>"

    def path(self, index: int) -> str:
        """The file that holds a sample."""
        return self._shards.all[int(self._shard_numbers(self._checked([index]))[0])].name

    def close(self) -> None:
        """Lets go of this process's open files. A later read opens them again."""
        self._shards.close()

    def _shard_numbers(self, indexes: Numbers) -> Numbers:
        return self._firsts.searchsorted(indexes, "right") - 1
