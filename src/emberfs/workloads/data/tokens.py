"""Samples of one size, in raw or .npy files."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from emberfs import Client
from emberfs.workloads.data.arrays import StoredArray, stored_arrays
from emberfs.workloads.data.dataset import ShardedDataset, Transform
from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.finding import Paths, find_files
from emberfs.workloads.data.shards import Numbers, Shards


class TokenDataset(ShardedDataset):
    """Runs of `sequence_length` tokens, `stride` apart; or, without it, the rows of .npy arrays.

    A batch is one array, so `collate_fn=torch.from_numpy` makes a tensor of it with no copy.
    `dtype` and `header_bytes` describe raw files; `astype` converts what is read.
    """

    def __init__(
        self,
        fs: Client,
        paths: Paths,
        sequence_length: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        stride: int | None = None,
        header_bytes: int = 0,
        astype: DTypeLike | None = None,
        transform: Transform = None,
    ) -> None:
        for name, value, least in (
            ("sequence_length", sequence_length, 1),
            ("stride", stride, 1),
            ("header_bytes", header_bytes, 0),
        ):
            if value is not None and operator.index(value) < least:
                raise ValueError(f"{name}={value} is too small; give at least {least}")
        if stride and not sequence_length:
            raise ValueError("a stride needs a sequence_length; give both, or neither")
        given = None if dtype is None else np.dtype(dtype)
        if given is not None and given.kind not in "biufc":
            raise ValueError(f"dtype={dtype!r} is not a type of number; give one such as 'uint16'")
        shards = Shards(fs, find_files(fs, paths, r"\.bin|\.npy"))
        self._arrays = arrays = stored_arrays(shards, given, header_bytes)
        self._dtype = (arrays[0].dtype if given is None else given).newbyteorder("=")
        self._astype = self._dtype if astype is None else np.dtype(astype)
        self._shape = (int(sequence_length),) if sequence_length else arrays[0].shape[1:]
        self._length = math.prod(self._shape)
        self._stride = int(stride or self._length)
        for shard, array in zip(shards.all, arrays, strict=True):
            self._check(shard.name, array, by_rows=not sequence_length)
        self._data_offsets = np.array([array.offset for array in arrays], np.int64)
        self._swapped = np.array([not array.dtype.isnative for array in arrays])
        self._scattered = np.array([array.fortran_order for array in arrays])
        spare = [math.prod(array.shape) - self._length for array in arrays]
        super().__init__(shards, [max(0, each // self._stride + 1) for each in spare], transform)

    def _check(self, name: str, array: StoredArray, *, by_rows: bool) -> None:
        if array.dtype.newbyteorder("=") != self._dtype:
            raise DatasetError(
                f"{name!r} holds {array.dtype.name}, but the dataset {self._dtype.name}; "
                "give files of one type, and use astype to convert"
            )
        if by_rows and (len(array.shape) < 2 or 0 in array.shape[1:]):
            raise DatasetError(f"{name!r} has no rows of tokens; give a sequence_length")
        if by_rows and array.shape[1:] != self._shape:
            raise DatasetError(
                f"{name!r} has rows of shape {array.shape[1:]}, but the first file {self._shape}; "
                "give files with equal rows, or a sequence_length"
            )

    def _read(self, indexes: Numbers) -> NDArray[Any]:
        numbers = self._shard_numbers(indexes)
        elements = (indexes - self._firsts[numbers]) * self._stride
        batch = np.empty((len(indexes), *self._shape), self._dtype)
        if self._scattered[numbers].any():
            self._shards.readinto(batch, *self._scattered_ranges(numbers, elements))
        else:
            offsets = self._data_offsets[numbers] + elements * self._dtype.itemsize
            self._shards.readinto(batch, numbers, offsets, self._length * self._dtype.itemsize)
        if (swapped := self._swapped[numbers]).any():
            batch[swapped] = batch[swapped].byteswap()
        converted = batch.astype(self._astype, copy=False)
        narrows = self._astype.kind in "iu" and not np.can_cast(self._dtype, self._astype)
        if narrows and self._dtype.kind in "iu" and len(lost := np.argwhere(converted != batch)):
            raise DatasetError(
                f"{self._shards.all[numbers[lost[0, 0]]].name!r} holds {batch[tuple(lost[0])]}, "
                f"which does not fit {self._astype}; give a wider astype, such as 'int64'"
            )
        return converted

    def _scattered_ranges(
        self, numbers: Numbers, elements: Numbers
    ) -> tuple[Numbers, Numbers, Numbers]:
        """In Fortran order, each element of a sample is a range of its own."""
        counts = np.where(self._scattered[numbers], self._length, 1)
        offsets = [
            self._arrays[number].offsets_of(first + np.arange(count))
            for number, first, count in zip(numbers, elements, counts, strict=True)
        ]
        lengths = self._length // counts * self._dtype.itemsize
        return numbers.repeat(counts), np.concatenate(offsets), lengths.repeat(counts)
