# cython: boundscheck=False, wraparound=False, cdivision=True
"""The per-range loops of a batched read, on the caller's side."""

import numpy as np

from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from emberfs.ranges cimport (
    ABSENT, BLOCK, DAMAGED, Range, blocks_touched, checksum_pieces, crc32c_blocks
)

from emberfs.chunk import RANGE


def split(
    const uint64_t[:, ::1] contents,
    const uint32_t[::1] chains,
    const int64_t[::1] which,
    const int64_t[::1] offsets,
    const int64_t[::1] lengths,
):
    cdef Py_ssize_t i, count = 0, file = 0
    cdef uint64_t offset, end, chunk_bytes, position = 0
    if lengths.shape[0] != offsets.shape[0] or (
        which is not None and which.shape[0] != offsets.shape[0]
    ):
        raise ValueError("the arrays of a batch differ in length")
    for i in range(offsets.shape[0]):
        if which is not None:
            file = which[i]
        if not 0 <= file < contents.shape[0] or offsets[i] < 0 or lengths[i] < 0:
            raise ValueError(f"range {i} has a negative offset or length, or names no file")
        chunk_bytes = contents[file, 2]
        if not chunk_bytes or not contents[file, 4]:
            raise ValueError(f"range {i} is of a file without chunks")
        if lengths[i]:
            end = <uint64_t>offsets[i] + <uint64_t>lengths[i]
            count += (end - 1) // chunk_bytes - offsets[i] // chunk_bytes + 1

    ranges, positions = np.empty(count, RANGE), np.empty(count, np.int64)
    if not count:
        return ranges, positions
    cdef uint8_t[::1] raw = ranges.view(np.uint8)
    cdef int64_t[::1] starts = positions
    cdef Range *piece = <Range *>&raw[0]
    count = 0
    for i in range(offsets.shape[0]):
        if which is not None:
            file = which[i]
        chunk_bytes = contents[file, 2]
        offset = offsets[i]
        end = offset + lengths[i]
        while offset < end and count < starts.shape[0]:
            piece.content, piece.epoch = contents[file, 0], contents[file, 1]
            piece.index, piece.offset = offset // chunk_bytes, offset % chunk_bytes
            piece.length = min(end - offset, chunk_bytes - piece.offset)
            piece.chain = chains[contents[file, 3] + piece.index % contents[file, 4]]
            starts[count] = position
            position += piece.length
            offset += piece.length
            piece += 1
            count += 1
    return ranges, positions


cdef inline uint64_t spread(uint64_t content, uint64_t index, uint64_t salt) noexcept:
    return ((index + content * 40503 + salt) * 0x9E3779B97F4A7C15ULL) >> 32


def turn(uint64_t content, uint64_t index, uint64_t salt):
    return spread(content, index, salt)


def choose(const uint8_t[::1] raw, const int32_t[:, ::1] choices, uint64_t salt):
    cdef Py_ssize_t i, count = raw.shape[0] // sizeof(Range)
    cdef const Range *ranges = <const Range *>&raw[0]
    cdef uint32_t chain
    result = np.empty(count, np.int32)
    cdef int32_t[::1] targets = result
    for i in range(count):
        chain = ranges[i].chain
        if chain < choices.shape[0] and choices[chain, 0]:
            targets[i] = choices[
                chain, 1 + spread(ranges[i].content, ranges[i].index, salt) % choices[chain, 0]
            ]
        else:
            targets[i] = -1
    return result


def cuts(
    const uint8_t[::1] raw,
    const int32_t[::1] targets,
    Py_ssize_t most_ranges,
    uint64_t most_bytes,
    uint64_t alone_bytes,
):
    cdef const Range *ranges = <const Range *>&raw[0]
    cdef Py_ssize_t i, start = 0, count = min(targets.shape[0], raw.shape[0] // <int>sizeof(Range))
    cdef uint64_t size = 0
    result = []
    for i in range(count):
        if i > start and (
            targets[i] != targets[start]
            or i - start == most_ranges
            or size + ranges[i].length > most_bytes
            or max(ranges[i].length, ranges[start].length) >= alone_bytes
        ):
            result.append((targets[start], start, i))
            start, size = i, 0
        size += ranges[i].length
    if count:
        result.append((targets[start], start, count))
    return result


def places(bytes raw, out, const int64_t[::1] positions, uint64_t least_mean_bytes):
    cdef const Range *ranges = <const Range *><const char *>raw
    cdef Py_ssize_t i, count = min(len(raw) // <int>sizeof(Range), positions.shape[0])
    cdef uint64_t size = 0
    for i in range(count):
        size += ranges[i].length
    if size < count * least_mean_bytes:
        return None
    return [out[positions[i] : positions[i] + ranges[i].length] for i in range(count)]


def accept(
    bytes raw,
    bytes outcomes,
    bytes checksums,
    const uint8_t[::1] payload,
    uint8_t[::1] out=None,
    const int64_t[::1] positions=None,
):
    cdef const Range *ranges = <const Range *><const char *>raw
    cdef const uint8_t *expected = <const uint8_t *>checksums
    cdef Py_ssize_t i, count = len(raw) // sizeof(Range)
    cdef size_t size = 0, pieces = 0, touched
    cdef bint whole_blocks = True, scatter = out is not None
    cdef bint in_place = scatter and not payload.shape[0]
    for i in range(count):
        size += ranges[i].length
        pieces += blocks_touched(ranges[i].offset, ranges[i].length)
        whole_blocks = whole_blocks and (ranges[i].offset | ranges[i].length) % BLOCK == 0
    if not size or (len(outcomes), len(checksums)) != (count, 4 * pieces):
        return bytearray([DAMAGED]) * count
    if in_place:
        whole_blocks = False
    elif <size_t>payload.shape[0] != size:
        return bytearray([DAMAGED]) * count
    if scatter:
        if positions is None or positions.shape[0] != count:
            raise ValueError("each range needs a position")
        for i in range(count):
            if not 0 <= positions[i] <= out.shape[0] - <int64_t>ranges[i].length:
                raise ValueError("a range lies outside the buffer")

    result = bytearray(outcomes)
    cdef uint8_t *outcome = result
    cdef const uint8_t *data = &payload[0]
    cdef uint32_t *actual = <uint32_t *>malloc(4 * pieces)
    if not actual:
        raise MemoryError
    with nogil:
        if whole_blocks:
            crc32c_blocks(data, pieces, actual)
        pieces = 0
        for i in range(count):
            touched = blocks_touched(ranges[i].offset, ranges[i].length)
            if in_place:
                data = &out[positions[i]]
            if outcome[i] <= ABSENT:
                if not whole_blocks:
                    checksum_pieces(data, ranges[i].offset, ranges[i].length, actual + pieces)
                if memcmp(actual + pieces, expected + 4 * pieces, 4 * touched):
                    outcome[i] = DAMAGED
                elif scatter and not in_place:
                    memcpy(&out[positions[i]], data, ranges[i].length)
            data += ranges[i].length
            pieces += touched
    free(actual)
    return result


def measure(
    const int64_t[::1] sizes,
    const int64_t[::1] which,
    const int64_t[::1] offsets,
    const int64_t[::1] lengths,
):
    cdef Py_ssize_t i, file = 0
    cdef int64_t total = 0
    if lengths.shape[0] != offsets.shape[0] or (
        which is not None and which.shape[0] != offsets.shape[0]
    ):
        raise ValueError("the arrays of a batch differ in length")
    for i in range(offsets.shape[0]):
        if which is not None:
            file = which[i]
        if not 0 <= file < sizes.shape[0]:
            raise ValueError(f"range {i} names file {file}, but there are {sizes.shape[0]} files")
        if offsets[i] < 0 or lengths[i] < 0 or lengths[i] > sizes[file] - offsets[i]:
            return i, 0
        if lengths[i] > INT64_MAX - total:
            raise ValueError("the ranges of this batch add up to more than any memory holds")
        total += lengths[i]
    return -1, total


def pieces(const uint8_t[::1] packed, const int64_t[::1] lengths):
    cdef Py_ssize_t i, position = 0
    result = []
    for i in range(lengths.shape[0]):
        if not 0 <= lengths[i] <= packed.shape[0] - position:
            raise ValueError("a range lies outside the buffer")
        result.append((<const char *>&packed[position])[:lengths[i]] if lengths[i] else b"")
        position += lengths[i]
    return result
