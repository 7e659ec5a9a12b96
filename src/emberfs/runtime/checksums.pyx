# cython: boundscheck=False, wraparound=False, cdivision=True
"""CRC32C, of a buffer and of each block in it."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from emberfs.ranges cimport blocks_touched, checksum_pieces, crc32c


# A typed memoryview would cost more to set up than a block does to check.
def checksum(data, uint32_t previous=0):
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    previous = crc32c(previous, <const uint8_t *>view.buf, view.len)
    PyBuffer_Release(&view)
    return previous


def block_checksums(data, uint64_t offset=0):
    cdef Py_buffer view
    cdef uint32_t *out
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        result = PyBytes_FromStringAndSize(NULL, 4 * blocks_touched(offset, view.len))
        out = <uint32_t *>PyBytes_AS_STRING(result)
        # Winning the GIL back costs more than a chunk does.
        if view.len <= 1 << 20:
            checksum_pieces(<const uint8_t *>view.buf, offset, view.len, out)
        else:
            with nogil:
                checksum_pieces(<const uint8_t *>view.buf, offset, view.len, out)
        return result
    finally:
        PyBuffer_Release(&view)
