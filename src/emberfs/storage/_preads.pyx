# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reads segments one system call at a time, without the GIL."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport EINTR, errno
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memset
from posix.types cimport off_t
from posix.uio cimport iovec

from emberfs.ranges cimport BLOCK
from emberfs.storage.segments cimport FILE_MASK, FILE_SHIFT, Segment


cdef extern from "<sys/uio.h>" nogil:
    enum: RWF_NOWAIT
    ssize_t preadv2(int fd, const iovec *vectors, int count, off_t offset, int flags)


cdef bint read_blocks(
    const int[::1] files, uint64_t place, size_t blocks, uint8_t *into, int flags
) noexcept nogil:
    cdef iovec vector = iovec(into, blocks * BLOCK)
    cdef ssize_t done
    if place >> FILE_SHIFT >= <uint64_t>files.shape[0]:
        return False
    while True:
        done = preadv2(files[place >> FILE_SHIFT], &vector, 1, (place & FILE_MASK) * BLOCK, flags)
        if done >= 0 or errno != EINTR:
            return done == <ssize_t>vector.iov_len


def read(const int[::1] files, bytes packed not None, uint8_t[::1] buffer, bint cached_only):
    cdef const Segment *segments = <const Segment *>PyBytes_AS_STRING(packed)
    cdef size_t i, block, left = 0, count = len(packed) // sizeof(Segment)
    cdef uint8_t *into
    rest = PyBytes_FromStringAndSize(NULL, len(packed))
    cdef Segment *unread = <Segment *>PyBytes_AS_STRING(rest)
    for i in range(count):
        if (<uint64_t>segments[i].slot + segments[i].blocks) * BLOCK > <uint64_t>buffer.shape[0]:
            raise ValueError("a segment lies outside the buffer")
    with nogil:
        for i in range(count):
            into = &buffer[<size_t>segments[i].slot * BLOCK]
            if read_blocks(
                files, segments[i].place, segments[i].blocks, into, RWF_NOWAIT if cached_only else 0
            ):
                continue
            if cached_only:
                unread[left] = segments[i]
                left += 1
                continue
            # One bad sector should cost one block.
            for block in range(segments[i].blocks):
                if not read_blocks(files, segments[i].place + block, 1, into + block * BLOCK, 0):
                    memset(into + block * BLOCK, 0, BLOCK)
    return rest[: left * sizeof(Segment)]
