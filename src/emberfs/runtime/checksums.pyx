# cython: boundscheck=False, wraparound=False, cdivision=True
"""CRC32C, of a buffer and of each block in it."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from emberfs.ranges cimport blocks_touched, checksum_pieces, crc32c


def checksum(const uint8_t[::1] data, uint32_t previous=0):
    return crc32c(previous, &data[0], data.shape[0]) if data.shape[0] else previous


def block_checksums(const uint8_t[::1] data, uint64_t offset=0):
    cdef size_t length = data.shape[0]
    if not length:
        return b""
    result = PyBytes_FromStringAndSize(NULL, 4 * blocks_touched(offset, length))
    cdef uint32_t *out = <uint32_t *>PyBytes_AS_STRING(result)
    # Giving up the GIL costs more than a few blocks do.
    if length <= 65536:
        checksum_pieces(&data[0], offset, length, out)
    else:
        with nogil:
            checksum_pieces(&data[0], offset, length, out)
    return result
