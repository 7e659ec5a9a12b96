"""WebDataset's shards."""

from array import array
from typing import Any

import numpy as np

from emberfs import File
from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.index import Spans
from emberfs.workloads.data.indexed import IndexedDataset
from emberfs.workloads.data.shards import Shard
from emberfs.workloads.data.tar_members import members
from emberfs.workloads.data.window import Window


class TarDataset(IndexedDataset):
    """Adjacent members whose names agree up to the first dot are one sample.

    It maps their lower-case extensions to bytes, and has `__key__` and the shard as `__url__`.
    """

    _KIND = "tar"
    _SUFFIX = r"\.tar|\.tgz"

    def _scan(self, file: File, shard: Shard) -> Spans:
        starts, ends = array("q"), array("q")
        current_key, extensions = None, set[str]()
        for member in members(Window(file).read, shard.name, 0, shard.size_bytes, whole=True):
            key, extension = _split(member.name)
            if not key:
                continue
            if key != current_key:
                current_key, extensions = key, set()
                starts.append(member.first_header_offset)
                ends.append(0)
            if extension in extensions:
                raise DatasetError(
                    f"{shard.name!r} has {member.name!r} a second time, at offset "
                    f"{member.first_header_offset}; give each sample a name of its own"
                )
            extensions.add(extension)
            ends[-1] = member.data_offset + member.size_bytes
        offsets = np.array(starts, np.int64)
        return Spans(offsets, np.array(ends, np.int64) - offsets)

    def _decode(self, data: bytes, name: str, offset: int) -> dict[str, Any]:
        def read(start: int, length: int) -> bytes:
            return data[start - offset : start - offset + length]

        sample: dict[str, Any] = {"__key__": None, "__url__": name}
        for member in members(read, name, offset, offset + len(data), whole=False):
            key, extension = _split(member.name)
            if key:
                sample["__key__"] = key
                sample[extension] = read(member.data_offset, member.size_bytes)
        return sample


def _split(name: str) -> tuple[str, str]:
    """The key and the extension; no key for a member that belongs to no sample."""
    directory, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    top = name.partition("/")[0]
    is_metadata = len(top) >= 4 and top.startswith("__") and top.endswith("__")
    if is_metadata or not (stem and dot):
        return "", ""
    return directory + slash + stem, extension.lower()
