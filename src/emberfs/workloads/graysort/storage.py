"""Files of records on the cluster."""

import errno
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, Self

import numpy as np

from emberfs import Client
from emberfs.workloads.graysort.records import RECORD_BYTES, Numbers, Records, empty

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Stretch:
    """Records that are numbered on from file to file.

    File i holds those from starts[i] up to starts[i + 1]; the stretch is `first` up to `end`.
    """

    paths: list[str]
    starts: Numbers
    first: int
    end: int

    @classmethod
    def find(cls, fs: Client, path: Path) -> Self:
        """All of a file, or of a directory's files in the order of their names."""
        path = cluster_path(path)
        sizes = {}
        if not fs.isdir(path):
            sizes[path] = fs.getsize(path)
        else:
            for entry in fs.scandir(path):
                if entry.name.startswith((".", "_")):
                    continue
                if not entry.is_file():
                    raise ValueError(f"{entry.path!r} is not a file; keep only records in {path!r}")
                sizes[entry.path] = entry.stat().st_size
        for name, size in sizes.items():
            if size % RECORD_BYTES:
                raise ValueError(
                    f"{name!r} ends {size % RECORD_BYTES} bytes into a record, so it is cut short "
                    f"or of another format; give files of whole {RECORD_BYTES}-byte records"
                )
        starts = np.cumsum([0, *sizes.values()], dtype=np.int64) // RECORD_BYTES
        return cls(list(sizes), starts, 0, int(starts[-1]))

    def __len__(self) -> int:
        return self.end - self.first

    def split(self, most_records: int) -> Iterator["Stretch"]:
        """Each part names only its own files, since it travels to a worker."""
        for first in range(self.first, self.end, most_records):
            end = min(first + most_records, self.end)
            low, high = self._file_of(first), self._file_of(end - 1) + 1
            yield Stretch(self.paths[low:high], self.starts[low : high + 1], first, end)

    def read(self, fs: Client) -> Records:
        records = empty(len(self))
        edges = self.starts.clip(self.first, self.end)
        offsets = (edges[:-1] - self.starts[:-1]) * RECORD_BYTES
        fs.readinto_ranges(records, self.paths, offsets, np.diff(edges) * RECORD_BYTES)
        return records

    def read_starts(self, fs: Client, numbers: Numbers, size_bytes: int) -> Records:
        """The first bytes of these records."""
        files = self.starts.searchsorted(numbers, "right") - 1
        offsets = (numbers - self.starts[files]) * RECORD_BYTES
        used, which = np.unique(files, return_inverse=True)
        out = np.empty((len(numbers), size_bytes), np.uint8)
        fs.readinto_ranges(out, [self.paths[i] for i in used], offsets, size_bytes, which=which)
        return out

    def describe(self, number: int) -> str:
        file = self._file_of(number)
        return f"record {number - self.starts[file]} of {self.paths[file]!r}"

    def _file_of(self, number: int) -> int:
        return int(self.starts.searchsorted(number, "right")) - 1


@dataclass(frozen=True)
class Scratch:
    """Where a job works, beside the directory that it will publish."""

    path: str

    def part(self, number: int) -> str:
        return f"{self.path}/parts/part-{number:06}"

    def run(self, number: int) -> str:
        return f"{self.path}/run-{number:06}"

    def write(self, fs: Client, path: str, pieces: Iterable[Any]) -> None:
        # Ray runs a task again when it loses a worker, whose first attempt may still be writing.
        attempt = f"{self.path}/attempt-{token_hex(8)}"
        with fs.open(attempt, "xb") as file:
            for piece in pieces:
                file.write(piece)
        fs.rename(attempt, path)


@contextmanager
def publishing(fs: Client, destination: Path) -> Iterator[Scratch]:
    """The scratch's parts become the new directory `destination`, all at once or not at all."""
    destination = cluster_path(destination).rstrip("/") or "/"
    if fs.lexists(destination):
        raise OSError(errno.EEXIST, "it exists; remove it, or name a new directory", destination)
    scratch = Scratch(posixpath.join(posixpath.dirname(destination), f".graysort-{token_hex(8)}"))
    fs.makedirs(f"{scratch.path}/parts")
    try:
        yield scratch
        fs.rename(f"{scratch.path}/parts", destination, overwrite=False)
    except BaseException as cause:
        try:
            fs.rmtree(scratch.path)
        except OSError:
            cause.add_note(f"remove {scratch.path!r}, which was left behind")
        raise
    fs.rmtree(scratch.path)


def cluster_path(path: Path) -> str:
    path = os.fsdecode(path)
    if path.startswith("ember:/"):
        raise ValueError(f"{path!r} is a URL; give a path on the client's cluster, as in '/data'")
    return path
