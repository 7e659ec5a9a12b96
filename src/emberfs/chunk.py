"""Chunks and blocks: sizes, keys, and the packed arrays of a batched read."""

import struct
from enum import IntEnum

import numpy as np

from emberfs.proto.common_pb2 import Content

BLOCK_BYTES = 4096
MIN_CHUNK_BYTES = BLOCK_BYTES
MAX_CHUNK_BYTES = 16 << 20
"""A chunk size is a power of two between the two."""
DEFAULT_CHUNK_BYTES = 1 << 20
DEFAULT_STRIPE = 16
MAX_STRIPE = 1024
MAX_REPLICAS = 8
MAX_FILE_BYTES = (1 << 63) - 1
LOCK_END = MAX_FILE_BYTES + 1
"""Where a lock ends that covers a file however far it grows."""

MAX_READ_RANGES = 4096
MAX_UPDATE_CHUNKS = 1024
MAX_UPDATE_BYTES = MAX_CHUNK_BYTES

KEY = struct.Struct(">IQQ")
"""Chain, content id, chunk index."""
EPOCH_INDEX = (1 << 64) - 1
"""The index of the empty chunk that holds a content's truncate epoch on a chain."""

RANGE = np.dtype(
    [
        ("content", "<u8"),
        ("index", "<u8"),
        ("chain", "<u4"),
        ("epoch", "<u4"),
        ("offset", "<u4"),
        ("length", "<u4"),
    ]
)
"""A range within one chunk. ranges.pxd has the same for native code."""


class Outcome(IntEnum):
    """How one range of a read fared."""

    DATA = 0
    HOLES = 1
    """Read, and at least in part never written."""
    ABSENT = 2
    """Read as zeros, since the replica knows no such chunk. No checksum vouches for that."""
    STALE_EPOCH = 3
    DAMAGED = 4
    PENDING = 5
    NOT_SERVING = 6


def whole_blocks(size_bytes: int) -> int:
    """Rounds up."""
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def chain_of(content: Content, index: int) -> int:
    """Frozen: stored files depend on it."""
    return content.chains[index % len(content.chains)]


def chain_bounds(chain: int) -> tuple[bytes, bytes]:
    """The keys of a chain are those with begin <= key < end."""
    return KEY.pack(chain, 0, 0), KEY.pack(chain + 1, 0, 0)


def key_after(key: bytes) -> bytes:
    return key + b"\0"
