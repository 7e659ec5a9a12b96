# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reads segments one system call at a time, without the GIL."""

from cpython.bytes cimport PyBytes_AS_STRING
from libc.errno cimport EINTR, errno
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memset
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_NONE, mincore, mmap, munmap
from posix.types cimport off_t
from posix.uio cimport iovec
from posix.unistd cimport _SC_PAGESIZE, sysconf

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
    cdef size_t i, block, done = 0, count = len(packed) // sizeof(Segment)
    cdef uint8_t *into
    for i in range(count):
        if (<uint64_t>segments[i].slot + segments[i].blocks) * BLOCK > <uint64_t>buffer.shape[0]:
            raise ValueError("a segment lies outside the buffer")
    with nogil:
        for i in range(count):
            into = &buffer[<size_t>segments[i].slot * BLOCK]
            if read_blocks(
                files, segments[i].place, segments[i].blocks, into, RWF_NOWAIT if cached_only else 0
            ):
                done += 1
                continue
            if cached_only:
                # Each miss starts a read of its own, where io_uring would start them all at once.
                break
            # One bad sector should cost one block.
            for block in range(segments[i].blocks):
                if not read_blocks(files, segments[i].place + block, 1, into + block * BLOCK, 0):
                    memset(into + block * BLOCK, 0, BLOCK)
    return packed[done * sizeof(Segment) :] if cached_only else b""


cdef uint64_t FILE_BYTES = <uint64_t>BLOCK << FILE_SHIFT
cdef uint64_t PAGE_BYTES = sysconf(_SC_PAGESIZE)


cdef class Residency:
    cdef void *_mapping  # Never touched: mincore wants an address.

    def __cinit__(self, int file):
        self._mapping = mmap(NULL, FILE_BYTES, PROT_NONE, MAP_SHARED, file, 0)

    def __dealloc__(self):
        if self._mapping and self._mapping != MAP_FAILED:
            munmap(self._mapping, FILE_BYTES)

    def covers(self, uint64_t offset, uint64_t size):
        cdef unsigned char cached[4097]
        cdef uint64_t page, skip = offset % PAGE_BYTES
        cdef uint64_t pages = (skip + size + PAGE_BYTES - 1) // PAGE_BYTES
        if self._mapping == MAP_FAILED or pages > sizeof(cached) or offset + size > FILE_BYTES:
            return False
        if mincore(<char *>self._mapping + offset - skip, skip + size, cached):
            return False
        for page in range(pages):
            if not cached[page] & 1:
                return False
        return True
