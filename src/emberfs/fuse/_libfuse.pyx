"""libfuse3's low-level API, for an event loop. It decides nothing; the .pyi describes it."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc cimport errno as c_errno
from libc.errno cimport EAGAIN, ECONNABORTED, EINTR, EIO, ENODEV, ENOENT, ENOMEM, ENOTCONN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset
from posix.stat cimport struct_stat
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.types cimport dev_t, gid_t, mode_t, off_t, pid_t, uid_t
from posix.unistd cimport read

from emberfs.fuse._lowlevel cimport *

import os

CAP_AUTO_INVAL_DATA = FUSE_CAP_AUTO_INVAL_DATA
CAP_CACHE_SYMLINKS = FUSE_CAP_CACHE_SYMLINKS
CAP_EXPLICIT_INVAL_DATA = FUSE_CAP_EXPLICIT_INVAL_DATA
CAP_HANDLE_KILLPRIV = FUSE_CAP_HANDLE_KILLPRIV

cdef enum:
    MAX_GROUPS = 65536
    MAX_BOUNDS = 32
    MAX_PARCELS = 8
    # The courier takes a reply from the first size on if others wait, and from the second always.
    BUSY_PARCEL_BYTES = 64 << 10
    PARCEL_BYTES = 512 << 10
    # The kernel knows a node by one number: the view above the inode id.
    VIEW_SHIFT = 48
    PAGE_BYTES = 4096
    WRITE_HEADER_BYTES = 80
    # Requests land here in the buffer, so that a write's payload starts a page.
    LANDING = PAGE_BYTES - WRITE_HEADER_BYTES

include "_courier.pxi"
include "_entry.pxi"
include "_request.pxi"
include "_callbacks.pxi"


cdef check_notified(int outcome):
    if outcome not in (0, -ENOENT):  # ENOENT: the kernel holds nothing of that inode.
        raise OSError(-outcome, os.strerror(-outcome))


@cython.final
cdef class Session:
    cdef fuse_session *native
    cdef dict handlers
    cdef object on_interrupt, allocate
    cdef unsigned enable, disable, max_write, max_background
    cdef object buffer
    cdef char *memory
    cdef Request interrupted
    cdef void *newest
    cdef Courier courier
    cdef readonly bint started
    cdef public bint refusing

    def __init__(self, *, on_interrupt, allocate, enable, disable, max_write, max_background):
        self.on_interrupt, self.allocate = on_interrupt, allocate
        self.enable, self.disable = enable, disable
        self.max_write, self.max_background = max_write, max_background
        self.renew_buffer()

    def __dealloc__(self):
        stop_courier(&self.courier)

    cdef fuse_session *live(self) except NULL:
        if self.native == NULL:
            raise ValueError("the FUSE session is not mounted")
        return self.native

    cdef renew_buffer(self):
        buffer = self.allocate(PAGE_BYTES + self.max_write)
        cdef unsigned char[::1] view = buffer
        self.buffer, self.memory = buffer, <char *>&view[0]

    cdef keep(self, const char *data, size_t size):
        # A payload that fills most of the buffer takes it along instead of being copied.
        if size * 4 < <size_t>self.max_write * 3:
            return data[:size]
        cdef size_t start = data - self.memory
        payload = self.buffer[start : start + size]
        self.renew_buffer()
        return payload

    def mount(self, bytes mountpoint, str options, dict handlers):
        cdef fuse_lowlevel_ops table = callbacks_for(handlers)
        cdef fuse_args arguments = fuse_args(0, NULL, 0)
        if self.handlers is not None:
            raise ValueError("a FUSE session mounts once")
        self.handlers = handlers
        try:
            for argument in (b"emberfs", b"-o", options.encode()):
                if fuse_opt_add_arg(&arguments, argument):
                    raise MemoryError
            self.native = fuse_session_new(&arguments, &table, sizeof(table), <void *>self)
        finally:
            fuse_opt_free_args(&arguments)
        if self.native == NULL or fuse_session_mount(self.native, mountpoint):
            return False
        os.set_blocking(self.fileno(), False)
        start_courier(&self.courier)
        return True

    def fileno(self):
        return fuse_session_fd(self.live())

    def process(self, int limit):
        cdef int descriptor = fuse_session_fd(self.live())
        cdef fuse_buf received
        cdef ssize_t size
        cdef int failure
        memset(&received, 0, sizeof(received))
        release_sent(&self.courier)
        for _ in range(limit):
            # libfuse reads the request in place, also after `keep` has given the buffer away.
            in_use = self.buffer
            size = read(descriptor, self.memory + LANDING, WRITE_HEADER_BYTES + self.max_write)
            if size < 0:
                failure = c_errno.errno
                if failure == EAGAIN:
                    break
                if failure in (EINTR, ENOENT):  # ENOENT: the request was withdrawn.
                    continue
                if failure in (ENODEV, ECONNABORTED):
                    fuse_session_exit(self.native)
                    break
                raise OSError(failure, os.strerror(failure))
            received.mem, received.size = self.memory + LANDING, size
            fuse_session_process_buf(self.native, &received)
            if self.interrupted is not None:
                request, self.interrupted = self.interrupted, None
                self.on_interrupt(request)
        return not fuse_session_exited(self.live())

    def unanswered(self):
        requests = []
        cdef Request request = <Request>self.newest if self.newest != NULL else None
        while request is not None:
            requests.append(request)
            request = <Request>request.older if request.older != NULL else None
        return requests

    def invalidate(self, fuse_ino_t inode, off_t offset, off_t length):
        cdef fuse_session *native = self.live()
        cdef int outcome
        with nogil:
            outcome = fuse_lowlevel_notify_inval_inode(native, inode, offset, length)
        check_notified(outcome)

    def raise_size(self, fuse_ino_t inode, off_t size):
        cdef fuse_session *native = self.live()
        cdef fuse_bufvec nothing
        cdef int outcome
        memset(&nothing, 0, sizeof(nothing))
        nothing.count = 1
        with nogil:
            outcome = fuse_lowlevel_notify_store(native, inode, size, &nothing, 0)
        check_notified(outcome)

    def close(self):
        cdef fuse_session *native = self.native
        if native != NULL:
            self.native, self.newest = NULL, NULL
            stop_courier(&self.courier)
            fuse_session_unmount(native)
            fuse_session_destroy(native)
