"""The stored form of one shard's offset index; docs/dataloader.md has the layout."""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.shards import Numbers, Shard

VERSION = 1
MAX_SAMPLE_BYTES = 1 << 30

_MAGIC = b"EMBERIDX"
_PREFIX = struct.Struct("<8sII")
_CHECKED_FROM = 12
_STAMP = struct.Struct("<QQQQ")


class Spans(NamedTuple):
    """Where a shard's samples lie, in order."""

    offsets: Numbers
    lengths: Numbers


def encode(shard: Shard, spans: Spans) -> bytes:
    ends = spans.offsets + spans.lengths
    gaps = spans.offsets - np.concatenate([[0], ends])[:-1]
    numbers = np.concatenate([gaps, spans.lengths]).astype("<i8")
    # Bytes of like significance go together: the high ones are all zeros, and cost nothing.
    planes = numbers.view(np.uint8).reshape(-1, 8).T.tobytes()
    checked = VERSION.to_bytes(4, "little") + _stamp(shard) + zlib.compress(planes, 1)
    return _MAGIC + zlib.crc32(checked).to_bytes(4, "little") + checked


def decode(shard: Shard, data: bytes, name: str) -> Spans | None:
    """None if the index is damaged, or is of other contents."""
    if len(data) < _PREFIX.size:
        return None
    magic, checksum, version = _PREFIX.unpack_from(data)
    if magic != _MAGIC or checksum != zlib.crc32(data[_CHECKED_FROM:]):
        return None
    if version > VERSION:
        raise DatasetError(
            f"the index {name!r} has version {version}, but this emberfs reads {VERSION}; "
            "upgrade emberfs, or give another index_dir"
        )
    if not data.startswith(_stamp(shard), _PREFIX.size):
        return None
    planes = np.frombuffer(zlib.decompress(data[_PREFIX.size + _STAMP.size :]), np.uint8)
    gaps, lengths = np.split(planes.reshape(8, -1).T.copy().view("<i8").ravel(), 2)
    return Spans(np.cumsum(gaps + lengths) - lengths, lengths)


def _stamp(shard: Shard) -> bytes:
    numbers = shard.inode, shard.size_bytes, shard.modified_nanoseconds, shard.changed_nanoseconds
    return _STAMP.pack(*(number % 2**64 for number in numbers))
