"""A cluster, through the public Python API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np

from emberfs import Client
from emberfs.bench.pattern import BLOCK_BYTES, Numbers
from emberfs.bench.target import MIB, ReadBlocks, ReadMode, ReadNext


class ApiTarget:
    """A `Target`. The client keeps no data beyond an open file's read-ahead."""

    batches = True
    cache_seconds = 0.0

    def __init__(self, client: Client) -> None:
        self._client = client

    def make_folder(self, path: PurePosixPath) -> None:
        self._client.mkdir(path)

    def remove_tree(self, path: PurePosixPath) -> None:
        self._client.rmtree(path)

    def write_stream(self, path: PurePosixPath, pieces: Iterable[memoryview]) -> None:
        with self._client.open(path, "xb") as file:
            for piece in pieces:
                file.write(piece)
            file.fsync()

    def read_modes(self, path: PurePosixPath) -> Sequence[ReadMode]:
        # The first lands in the buffer uncopied; the second is served from read-ahead.
        return (ReadMode("readinto", 16 * MIB), ReadMode("readinto", MIB))

    @contextmanager
    def open_stream(self, path: PurePosixPath, mode: ReadMode) -> Iterator[ReadNext]:
        with self._client.open(path, "rb") as file:
            yield file.readinto

    @contextmanager
    def open_blocks(self, path: PurePosixPath) -> Iterator[ReadBlocks]:
        with self._client.open(path, "rb") as file:

            def read(out: memoryview, offsets: Numbers) -> int:
                return file.readinto_ranges(out, offsets, np.full_like(offsets, BLOCK_BYTES))

            yield read

    def write_files(self, files: Mapping[str, memoryview]) -> None:
        self._client.write_files(files)

    def file_sizes(self, paths: Sequence[str]) -> list[int]:
        return [self._client.stat(path).st_size for path in paths]

    def read_files(self, paths: Sequence[str]) -> Sequence[bytes | memoryview]:
        return self._client.read_files(paths)
