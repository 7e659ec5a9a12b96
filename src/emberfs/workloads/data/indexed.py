"""Samples of varying size, found through an offset index."""

import os
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from emberfs import Client, File
from emberfs.workloads.data.dataset import ShardedDataset, Transform
from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.finding import Path, Paths, find_files
from emberfs.workloads.data.index import Spans
from emberfs.workloads.data.indexing import all_spans
from emberfs.workloads.data.shards import Numbers, Shard, Shards


class IndexedDataset(ShardedDataset):
    _KIND: ClassVar[str]
    _SUFFIX: ClassVar[str]

    def __init__(
        self,
        fs: Client,
        paths: Paths,
        *,
        index_dir: Path | None = None,
        transform: Transform = None,
    ) -> None:
        shards = Shards(fs, find_files(fs, paths, self._SUFFIX))
        self._index_dir = None if index_dir is None else os.fsdecode(index_dir)
        self._table: tuple[Numbers, NDArray[np.int32]] | None
        counts, self._table = self._load(shards)
        super().__init__(shards, counts, transform)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_table": None}

    @abstractmethod
    def _scan(self, file: File, shard: Shard) -> Spans: ...

    @abstractmethod
    def _decode(self, data: bytes, name: str, offset: int) -> Any: ...

    def _load(self, shards: Shards) -> tuple[list[int], tuple[Numbers, NDArray[np.int32]]]:
        offsets, lengths = [], []
        for spans in all_spans(shards, self._KIND, self._scan, self._index_dir):
            offsets.append(spans.offsets)
            lengths.append(spans.lengths.astype(np.int32))
        return list(map(len, offsets)), (np.concatenate(offsets), np.concatenate(lengths))

    def _read(self, indexes: Numbers) -> list[Any]:
        if self._table is None:
            _, self._table = self._load(self._shards)
        numbers, shards = self._shard_numbers(indexes), self._shards.all
        offsets, lengths = self._table[0][indexes], self._table[1][indexes].astype(np.int64)
        pieces = self._shards.read(numbers, offsets, lengths)
        samples = []
        for data, number, offset in zip(pieces, numbers.tolist(), offsets.tolist(), strict=True):
            try:
                samples.append(self._decode(data, shards[number].name, offset))
            except DatasetError:
                # That it was rewritten while open is the better explanation.
                with self._shards.fs.open(shards[number].name, "rb") as file:
                    shards[number].confirm(file)
                raise
        return samples
