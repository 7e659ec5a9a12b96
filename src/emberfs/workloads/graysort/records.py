"""Arithmetic on arrays of records, one to a row. No step does Python work for each record."""

import hashlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

RECORD_BYTES = 100
KEY_BYTES = 10
PIECE_RECORDS = 1 << 15
"""How many are streamed, or given temporary arrays, at a time."""

Records: TypeAlias = NDArray[np.uint8]
Numbers: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.bytes_]

_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"emberfs graysort 1").digest(200), "<u8") | 1


def empty(count: int) -> Records:
    return np.empty((count, RECORD_BYTES), np.uint8)


def keys_of(records: Records) -> Keys:
    """NumPy compares these as unsigned bytes, NULs included."""
    return _leading(records, f"S{KEY_BYTES}")


def _leading(rows: Records, dtype: str) -> NDArray[Any]:
    return rows[:, : np.dtype(dtype).itemsize].view(dtype)[:, 0]


def checksum(records: Records) -> int:
    """The sum of the records' hashes, modulo 2**64."""
    hashes = np.einsum("ij,j->i", records.view("<u4"), _MULTIPLIERS)
    # Were the hash linear, two records could trade their payloads unnoticed.
    for multiplier in _MULTIPLIERS[:2]:
        hashes ^= hashes >> 32
        hashes *= multiplier
    return int(hashes.sum(dtype=np.uint64))


def first_descent(records: Records) -> int | None:
    """The first record whose key is less than the one before."""
    high = _leading(records, ">u8").astype(np.uint64)
    suspects = np.flatnonzero(high[1:] <= high[:-1])
    keys = keys_of(records)
    descents = suspects[keys[suspects + 1] < keys[suspects]]
    return int(descents[0]) + 1 if len(descents) else None


def ranks(keys: Records, numbers: Numbers) -> Keys:
    """Each key followed by its record's number in the input, so that no two are equal."""
    joined = np.empty((len(numbers), KEY_BYTES + 8), np.uint8)
    joined[:, :KEY_BYTES] = keys[:, :KEY_BYTES]
    joined[:, KEY_BYTES:].view(">u8")[:, 0] = numbers
    return _leading(joined, f"S{KEY_BYTES + 8}")


def partitions_of(records: Records, first_number: int, splitters: Keys) -> NDArray[np.uint16]:
    """For each record, how many of the sorted `splitters` are at most its rank."""
    rows = np.frombuffer(splitters.tobytes(), np.uint8).reshape(-1, splitters.itemsize)
    within = np.bincount(_leading(rows, ">u2"), minlength=1 << 16)
    # A two-byte prefix settles it, unless a splitter has the same one.
    by_prefix, shared = within.cumsum().astype(np.uint16), within > 0
    partitions = np.empty(len(records), np.uint16)
    for start in range(0, len(records), PIECE_RECORDS):
        piece = records[start : start + PIECE_RECORDS]
        prefixes = _leading(piece, ">u2").astype(np.intp)
        partitions[start : start + len(piece)] = by_prefix[prefixes]
        close = np.flatnonzero(shared[prefixes])
        exact = ranks(piece[close, :KEY_BYTES], close + (first_number + start))
        partitions[start + close] = splitters.searchsorted(exact, "right")
    return partitions


def sorted_order(records: Records) -> Numbers:
    """A stable argsort by key.

    Sorting plain integers is several times as fast as an argsort. So each holds as much of a key
    as fits above its row's number, and only the rows that tie are compared in full.
    """
    if not len(records):
        return np.empty(0, np.int64)
    row_bits = len(records).bit_length()
    packed = _leading(records, ">u8").astype(np.uint64)
    packed -= packed.min()
    packed >>= max(int(packed.max()).bit_length() + row_bits - 64, 0)
    packed <<= row_bits
    packed |= np.arange(len(records), dtype=np.uint64)
    packed.sort()
    same = (packed[1:] ^ packed[:-1]) < (1 << row_bits)
    tied = np.append(same, False)
    tied[1:] |= same
    packed &= (1 << row_bits) - 1
    order = packed.view(np.int64)
    rows = order[tied]
    order[tied] = rows[keys_of(records)[rows].argsort(kind="stable")]
    return order


def in_order(records: Records, order: Numbers) -> Iterator[Records]:
    """Pieces of records[order]. Each is overwritten by the next."""
    buffer = empty(min(len(order), PIECE_RECORDS))
    for start in range(0, len(order), PIECE_RECORDS):
        rows = order[start : start + PIECE_RECORDS]
        # In its default mode, `take` fills a copy of `out` first.
        yield records.take(rows, axis=0, out=buffer[: len(rows)], mode="clip")
