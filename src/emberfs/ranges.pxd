# Ranges and their checksums, as native code on both ends of a read sees them.
from libc.stdint cimport uint8_t, uint32_t, uint64_t


cdef extern from "crc32c.h" nogil:
    enum: BLOCK "EMBER_BLOCK"
    uint32_t crc32c(uint32_t previous, const uint8_t *data, size_t size)
    void crc32c_blocks(const uint8_t *data, size_t count, uint32_t *out)


# As emberfs.chunk.RANGE.
cdef packed struct Range:
    uint64_t content
    uint64_t index
    uint32_t chain
    uint32_t epoch
    uint32_t offset
    uint32_t length


# As emberfs.chunk.Outcome.
cdef enum:
    DATA = 0
    HOLES = 1
    ABSENT = 2
    STALE_EPOCH = 3
    DAMAGED = 4


cdef inline size_t blocks_touched(uint64_t offset, uint64_t length) noexcept nogil:
    return (offset + length - 1) // BLOCK - offset // BLOCK + 1 if length else 0


cdef inline void checksum_pieces(
    const uint8_t *data, uint64_t offset, uint64_t length, uint32_t *out
) noexcept nogil:
    """One checksum for each part of the range that lies in one block."""
    cdef uint64_t head = min(length, (BLOCK - offset % BLOCK) % BLOCK)
    cdef uint64_t whole = (length - head) // BLOCK
    cdef uint64_t tail = (length - head) % BLOCK
    if head:
        out[0] = crc32c(0, data, head)
        out += 1
    crc32c_blocks(data + head, whole, out)
    if tail:
        out[whole] = crc32c(0, data + length - tail, tail)
