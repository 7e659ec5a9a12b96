# A request from the kernel, and the forms that its one reply can take.


@cython.final
@cython.freelist(16)
cdef class Stat:
    cdef struct_stat value
    cdef public unsigned short view

    def __init__(
        self, uint64_t inode, mode_t mode, uint64_t links, uid_t uid, gid_t gid, dev_t device,
        off_t size, int block_bytes, int64_t atime, long atime_ns, int64_t mtime, long mtime_ns,
        int64_t ctime, long ctime_ns, uint64_t allocated_bytes=0,
    ):
        cdef struct_stat *value = &self.value
        value.st_ino, value.st_mode, value.st_nlink = inode, mode, links
        value.st_uid, value.st_gid, value.st_rdev = uid, gid, device
        value.st_size, value.st_blksize = size, block_bytes
        value.st_blocks = allocated_bytes >> 9
        value.st_atim.tv_sec, value.st_atim.tv_nsec = atime, atime_ns
        value.st_mtim.tv_sec, value.st_mtim.tv_nsec = mtime, mtime_ns
        value.st_ctim.tv_sec, value.st_ctim.tv_nsec = ctime, ctime_ns


cdef fuse_entry_param entry_of(Stat stat, double name_seconds, double stat_seconds) noexcept:
    cdef fuse_entry_param entry
    memset(&entry, 0, sizeof(entry))
    if stat is not None:
        entry.ino, entry.attr = stat.value.st_ino | <uint64_t>stat.view << VIEW_SHIFT, stat.value
    entry.entry_timeout, entry.attr_timeout = name_seconds, stat_seconds
    return entry


cdef fuse_file_info opened(uint64_t handle, bint direct, bint keep_pages) noexcept:
    cdef fuse_file_info info
    memset(&info, 0, sizeof(info))
    info.fh, info.direct_io, info.keep_cache = handle, direct, keep_pages
    return info


@cython.final
@cython.no_gc_clear
cdef class Request:
    cdef fuse_req_t pending
    cdef Session session
    # The session's list of unanswered requests. It needs no references: each leaves as it goes.
    cdef void *older
    cdef void *newer
    cdef Entry entry
    cdef double began
    cdef readonly str operation
    cdef readonly uid_t uid
    cdef readonly gid_t gid
    cdef readonly pid_t pid
    cdef readonly unsigned short view, target_view
    cdef public object end_wait

    def __dealloc__(self):
        if self.waiting():
            fuse_reply_err(self.take(), EIO)

    cdef inline bint waiting(self) noexcept:
        return self.pending != NULL and self.session.native != NULL

    cdef inline fuse_req_t take(self) noexcept:
        # libfuse frees a request with its reply, whether or not the kernel takes it.
        cdef fuse_req_t pending = self.pending
        self.pending = NULL
        if self.older != NULL:
            (<Request>self.older).newer = self.newer
        if self.newer != NULL:
            (<Request>self.newer).older = self.older
        else:
            self.session.newest = self.older
        self.entry.count(now() - self.began)
        return pending

    cdef inline void enlist(self) noexcept:
        self.older = self.session.newest
        self.session.newest = <void *>self
        if self.older != NULL:
            (<Request>self.older).newer = <void *>self

    @property
    def answered(self):
        return not self.waiting()

    @property
    def age_seconds(self):
        return now() - self.began

    def groups(self):
        cdef gid_t *groups = <gid_t *>PyMem_Malloc(MAX_GROUPS * sizeof(gid_t))
        if groups == NULL:
            raise MemoryError
        try:
            count = fuse_req_getgroups(self.pending, MAX_GROUPS, groups) if self.waiting() else 0
            return [groups[index] for index in range(min(count, MAX_GROUPS))]
        finally:
            PyMem_Free(groups)

    def reply(self, int errno=0):
        return self.waiting() and fuse_reply_err(self.take(), errno) == 0

    def reply_entry(self, Stat stat, double name_seconds, double stat_seconds):
        cdef fuse_entry_param entry = entry_of(stat, name_seconds, stat_seconds)
        return self.waiting() and fuse_reply_entry(self.take(), &entry) == 0

    def reply_stat(self, Stat stat not None, double seconds):
        return self.waiting() and fuse_reply_attr(self.take(), &stat.value, seconds) == 0

    def reply_open(self, uint64_t handle, bint direct=False, bint keep_pages=False):
        cdef fuse_file_info info = opened(handle, direct, keep_pages)
        return self.waiting() and fuse_reply_open(self.take(), &info) == 0

    def reply_create(
        self, Stat stat not None, double name_seconds, double stat_seconds, uint64_t handle,
        bint direct, bint keep_pages,
    ):
        cdef fuse_entry_param entry = entry_of(stat, name_seconds, stat_seconds)
        cdef fuse_file_info info = opened(handle, direct, keep_pages)
        return self.waiting() and fuse_reply_create(self.take(), &entry, &info) == 0

    def reply_data(self, data):
        cdef Py_buffer view
        if not self.waiting():
            return
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        self.entry.moved_bytes += view.len
        cdef fuse_req_t pending = self.take()
        cdef Py_ssize_t least = PARCEL_BYTES if self.session.newest == NULL else BUSY_PARCEL_BYTES
        if view.len >= least and has_room(&self.session.courier):
            fuse_req_interrupt_func(pending, NULL, NULL)  # This object may be gone by then.
            hand_over(&self.session.courier, pending, &view)
        else:
            fuse_reply_buf(pending, <char *>view.buf, view.len)
            PyBuffer_Release(&view)

    def reply_written(self, size_t count):
        self.entry.moved_bytes += count
        return self.waiting() and fuse_reply_write(self.take(), count) == 0

    def reply_listing(self, size_t size, entries, bint plus, double name_seconds,
                      double stat_seconds):
        cdef bytearray packed = bytearray(size)
        cdef char *start = packed
        cdef size_t used = 0, needed
        cdef fuse_entry_param entry
        cdef bytes name
        cdef off_t following
        for name, inode, mode, stat, following in entries:
            entry = entry_of(stat, name_seconds, stat_seconds)
            entry.attr.st_ino = inode
            if stat is None:
                entry.attr.st_mode = mode
            if not self.waiting():
                break
            if plus:
                needed = fuse_add_direntry_plus(
                    self.pending, start + used, size - used, name, &entry, following
                )
            else:
                needed = fuse_add_direntry(
                    self.pending, start + used, size - used, name, &entry.attr, following
                )
            if needed > size - used:
                break
            used += needed
        return self.waiting() and fuse_reply_buf(self.take(), start, used) == 0

    def reply_statfs(self, block_bytes, blocks, free_blocks, files, free_files, name_bytes):
        cdef struct_statvfs figures
        memset(&figures, 0, sizeof(figures))
        figures.f_bsize = figures.f_frsize = block_bytes
        figures.f_blocks, figures.f_files, figures.f_namemax = blocks, files, name_bytes
        figures.f_bfree = figures.f_bavail = free_blocks
        figures.f_ffree = figures.f_favail = free_files
        return self.waiting() and fuse_reply_statfs(self.take(), &figures) == 0

    def reply_xattr_size(self, size_t size):
        return self.waiting() and fuse_reply_xattr(self.take(), size) == 0

    def reply_lock(self, short kind, off_t start, off_t length, pid_t pid):
        cdef struct_flock lock
        memset(&lock, 0, sizeof(lock))
        lock.l_type, lock.l_start, lock.l_len, lock.l_pid = kind, start, length, pid
        return self.waiting() and fuse_reply_lock(self.take(), &lock) == 0

    def reply_offset(self, off_t offset):
        return self.waiting() and fuse_reply_lseek(self.take(), offset) == 0
