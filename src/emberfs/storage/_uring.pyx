# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reads segments through io_uring, so that one thread keeps a disk's queue full."""

import os
from collections import deque

from cpython.bytes cimport PyBytes_AS_STRING
from libc.errno cimport EAGAIN, EBUSY, EINTR
from libc.stdint cimport int32_t, uint8_t, uint64_t

from emberfs.ranges cimport BLOCK
from emberfs.storage.segments cimport FILE_MASK, FILE_SHIFT, Segment


cdef extern from "<liburing.h>" nogil:
    struct io_uring:
        int ring_fd
    struct io_uring_sqe:
        uint64_t user_data
    struct io_uring_cqe:
        uint64_t user_data
        int32_t res
    int io_uring_queue_init(unsigned entries, io_uring *ring, unsigned flags)
    void io_uring_queue_exit(io_uring *ring)
    io_uring_sqe *io_uring_get_sqe(io_uring *ring)
    void io_uring_prep_read(io_uring_sqe *sqe, int fd, void *into, unsigned size, uint64_t offset)
    int io_uring_submit(io_uring *ring)
    int io_uring_submit_and_wait(io_uring *ring, unsigned count)
    int io_uring_peek_cqe(io_uring *ring, io_uring_cqe **cqe)
    void io_uring_cqe_seen(io_uring *ring, io_uring_cqe *cqe)


cdef enum:
    DEPTH = 256


cdef class _Job:
    cdef object tag
    cdef const int[::1] files
    cdef bytes packed
    cdef uint8_t[::1] buffer  # Keeps the memory alive for as long as the kernel may write to it.
    cdef size_t issued, completed, count
    cdef bint failed


cdef class Ring:
    cdef io_uring _ring
    cdef bint _open
    cdef object _waiting
    cdef dict _running
    cdef uint64_t _last_job
    cdef int _in_flight

    def __cinit__(self):
        cdef int result = io_uring_queue_init(DEPTH, &self._ring, 0)
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        self._open, self._waiting, self._running = True, deque(), {}

    def fileno(self):
        return self._ring.ring_fd

    def add(self, tag, const int[::1] files, bytes packed not None, uint8_t[::1] buffer):
        cdef const Segment *segments = <const Segment *>PyBytes_AS_STRING(packed)
        cdef _Job job = _Job()
        cdef size_t i
        job.tag, job.files, job.packed, job.buffer = tag, files, packed, buffer
        job.count = len(packed) // sizeof(Segment)
        if not self._open or not job.count:
            raise ValueError("a read needs an open ring and a segment")
        for i in range(job.count):
            if (<uint64_t>segments[i].slot + segments[i].blocks) * BLOCK > <size_t>buffer.shape[0]:
                raise ValueError("a segment lies outside the buffer")
        self._last_job = (self._last_job + 1) & 0xFFFFFFFF
        self._running[self._last_job] = job
        self._waiting.append(self._last_job)

    def pump(self):
        cdef int result
        finished = []
        while self._open:
            self._reap(finished)
            if not self._issue():
                break
            with nogil:
                result = io_uring_submit(&self._ring)
                while -result in (EINTR, EAGAIN, EBUSY):
                    result = io_uring_submit(&self._ring)
            if result < 0:
                raise OSError(-result, os.strerror(-result))
        return finished

    cdef int _issue(self) except -1:
        cdef const Segment *segment
        cdef io_uring_sqe *entry
        cdef uint64_t number, file
        cdef int issued = 0
        cdef _Job job
        while self._waiting and self._in_flight < DEPTH:
            number = self._waiting[0]
            job = self._running[number]
            while job.issued < job.count and self._in_flight < DEPTH:
                entry = io_uring_get_sqe(&self._ring)
                if not entry:
                    return 1
                segment = <const Segment *>PyBytes_AS_STRING(job.packed) + job.issued
                file = segment.place >> FILE_SHIFT
                io_uring_prep_read(
                    entry,
                    job.files[file] if file < <uint64_t>job.files.shape[0] else -1,
                    &job.buffer[<size_t>segment.slot * BLOCK],
                    segment.blocks * BLOCK,
                    (segment.place & FILE_MASK) * BLOCK,
                )
                entry.user_data = number << 32 | segment.blocks
                job.issued += 1
                self._in_flight += 1
                issued += 1
            if job.issued == job.count:
                self._waiting.popleft()
        return issued

    cdef _reap(self, list finished):
        cdef io_uring_cqe *completion
        cdef uint64_t number
        cdef _Job job
        while io_uring_peek_cqe(&self._ring, &completion) == 0:
            number = completion.user_data >> 32
            job = self._running[number]
            if completion.res != <int32_t>(completion.user_data & 0xFFFFFFFFU) * BLOCK:
                job.failed = True
            io_uring_cqe_seen(&self._ring, completion)
            self._in_flight -= 1
            job.completed += 1
            if job.completed == job.count:
                del self._running[number]
                finished.append((job.tag, not job.failed))

    def close(self):
        if self._open:
            while self._in_flight:
                io_uring_submit_and_wait(&self._ring, 1)
                self._reap([])
            io_uring_queue_exit(&self._ring)
            self._open = False
