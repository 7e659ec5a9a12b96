"""Where the elements of a .npy or raw file lie."""

import io
import math
import re
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from emberfs.workloads.data.errors import DatasetError, refuse_compressed, truncated
from emberfs.workloads.data.finding import COMPRESSED_SUFFIX
from emberfs.workloads.data.shards import Numbers, Shard, Shards

_MAGIC = b"\x93NUMPY"
_USUAL_HEADER_BYTES = 512
_MAX_HEADER_BYTES = 1 << 17


class StoredArray(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool

    def offsets_of(self, elements: Numbers) -> Numbers:
        """`elements` count through the array in C order, however it is stored."""
        if self.fortran_order:
            places = np.unravel_index(elements, self.shape)
            elements = np.asarray(np.ravel_multi_index(places, self.shape, order="F"))
        return self.offset + elements * self.dtype.itemsize


def stored_arrays(
    shards: Shards, dtype: np.dtype[Any] | None, header_bytes: int
) -> list[StoredArray]:
    """`dtype` and `header_bytes` describe the files that have no .npy header."""
    heads = shards.fs.read_ranges(
        [shard.name for shard in shards.all],
        [0] * len(shards.all),
        [min(shard.size_bytes, _USUAL_HEADER_BYTES) for shard in shards.all],
    )
    return [
        _npy(shards, shard, head)
        if head.startswith(_MAGIC)
        else _raw(shard, head, dtype, header_bytes)
        for shard, head in zip(shards.all, heads, strict=True)
    ]


def _raw(shard: Shard, head: bytes, dtype: np.dtype[Any] | None, header_bytes: int) -> StoredArray:
    name = shard.name
    # Any bytes are valid tokens, so a compressor's magic number alone proves nothing.
    if dtype is None or re.search(COMPRESSED_SUFFIX + "$", name, re.IGNORECASE):
        refuse_compressed(name, head)
    if name.endswith(".npy") and _MAGIC.startswith(head):
        raise truncated(name, shard.size_bytes, "it ends within its header")
    if dtype is None:
        raise DatasetError(f"{name!r} has no .npy header; give its type, as in dtype='uint16'")
    count, rest = divmod(shard.size_bytes - header_bytes, dtype.itemsize)
    if count < 0:
        raise truncated(name, shard.size_bytes, "it ends within its header")
    if rest:
        raise DatasetError(
            f"{name!r} is truncated, or not of {dtype}: it ends within the token at offset "
            f"{shard.size_bytes - rest}; check dtype, or copy the file again"
        )
    return StoredArray(header_bytes, dtype, (count,), False)


def _npy(shards: Shards, shard: Shard, head: bytes) -> StoredArray:
    name, version = shard.name, int.from_bytes(head[6:7])
    start = 10 if version == 1 else 12
    offset = start + int.from_bytes(head[8:start], "little")
    if len(head) > 6 and version not in (1, 2, 3):
        raise DatasetError(f"{name!r} is of .npy version {version}; save it as version 1, 2 or 3")
    if offset > shard.size_bytes:
        raise truncated(name, shard.size_bytes, "it ends within its header")
    if len(head) < offset <= _MAX_HEADER_BYTES:
        (head,) = shards.fs.read_ranges([name], [0], [offset])
    # Version 3 differs from 2 only in how it encodes field names, which numbers do not have.
    parse: Any = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = parse(io.BytesIO(head[8:]), _MAX_HEADER_BYTES)
    except (ValueError, SyntaxError, TypeError, TokenError):
        shape = None
    if shape is None or any(side < 0 for side in shape):
        raise DatasetError(f"{name!r} has a damaged .npy header at offset {start}; save it again")
    if dtype.kind not in "biufc" or not shape:
        raise DatasetError(f"{name!r} holds {dtype} of shape {shape}; save an array of numbers")
    end = offset + math.prod(shape) * dtype.itemsize
    if end > shard.size_bytes:
        raise truncated(name, shard.size_bytes, f"its header promises {end} bytes, but it ends")
    if end < shard.size_bytes:
        raise DatasetError(
            f"{name!r} goes on after its array, at offset {end}; save one array to each file"
        )
    return StoredArray(offset, dtype, shape, fortran_order and len(shape) > 1)
