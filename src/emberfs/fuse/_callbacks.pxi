# libfuse's callbacks. Each turns its arguments into Python's, in the order that the .pyi lists.


cdef inline uint64_t id_of(N node) noexcept:
    return node & ((<uint64_t>1 << VIEW_SHIFT) - 1)


cdef void dispatch(R req, str operation, tuple arguments, N node=0, N target=0) noexcept:
    cdef const fuse_ctx *context = fuse_req_ctx(req)
    cdef Request request = Request.__new__(Request)
    request.session = <Session>fuse_req_userdata(req)
    request.entry = request.session.handlers[operation]
    request.pending, request.operation, request.began = req, operation, now()
    request.uid, request.gid, request.pid = context.uid, context.gid, context.pid
    request.view, request.target_view = node >> VIEW_SHIFT, target >> VIEW_SHIFT
    request.enlist()
    if request.session.refusing:
        request.reply(ENOTCONN)
    else:
        request.entry.begin(request, arguments)
    if request.waiting():
        # No reference is needed: a Request is answered before it goes, which ends the callback.
        fuse_req_interrupt_func(req, on_interrupt, <void *>request)


cdef void on_interrupt(R req, void *request) noexcept:
    # libfuse holds the request's lock here, so Python hears of it afterwards.
    (<Request>request).session.interrupted = <Request>request


cdef void on_init(void *data, fuse_conn_info *connection) noexcept:
    cdef Session session = <Session>data
    connection.want = (connection.want | session.enable & connection.capable) & ~session.disable
    connection.max_write = min(connection.max_write, session.max_write)
    connection.max_background = connection.congestion_threshold = session.max_background
    session.started = True


cdef object handle_of(F *info):
    return None if info == NULL else info.fh


cdef void on_lookup(R req, N parent, const char *name) noexcept:
    dispatch(req, "lookup", (id_of(parent), name), parent)

cdef void on_getattr(R req, N inode, F *info) noexcept:
    dispatch(req, "getattr", (id_of(inode), handle_of(info)))

cdef void on_setattr(R req, N inode, struct_stat *to, int given, F *info) noexcept:
    changes = {}
    if given & FUSE_SET_ATTR_MODE:
        changes["mode"] = to.st_mode
    if given & FUSE_SET_ATTR_UID:
        changes["uid"] = to.st_uid
    if given & FUSE_SET_ATTR_GID:
        changes["gid"] = to.st_gid
    if given & FUSE_SET_ATTR_SIZE:
        changes["size"] = to.st_size
    if given & FUSE_SET_ATTR_ATIME_NOW:
        changes["atime_now"] = True
    elif given & FUSE_SET_ATTR_ATIME:
        changes["atime"] = {"seconds": to.st_atim.tv_sec, "nanoseconds": to.st_atim.tv_nsec}
    if given & FUSE_SET_ATTR_MTIME_NOW:
        changes["mtime_now"] = True
    elif given & FUSE_SET_ATTR_MTIME:
        changes["mtime"] = {"seconds": to.st_mtim.tv_sec, "nanoseconds": to.st_mtim.tv_nsec}
    dispatch(req, "setattr", (id_of(inode), changes, handle_of(info)))

cdef void on_readlink(R req, N inode) noexcept:
    dispatch(req, "readlink", (id_of(inode),))

cdef void on_mknod(R req, N parent, const char *name, mode_t mode, dev_t device) noexcept:
    dispatch(req, "mknod", (id_of(parent), name, mode, device), parent)

cdef void on_mkdir(R req, N parent, const char *name, mode_t mode) noexcept:
    dispatch(req, "mkdir", (id_of(parent), name, mode), parent)

cdef void on_unlink(R req, N parent, const char *name) noexcept:
    dispatch(req, "unlink", (id_of(parent), name))

cdef void on_rmdir(R req, N parent, const char *name) noexcept:
    dispatch(req, "rmdir", (id_of(parent), name))

cdef void on_symlink(R req, const char *target, N parent, const char *name) noexcept:
    dispatch(req, "symlink", (id_of(parent), name, target), parent)

cdef void on_rename(
    R req, N parent, const char *name, N new_parent, const char *new_name, unsigned flags
) noexcept:
    arguments = id_of(parent), name, id_of(new_parent), new_name, flags
    dispatch(req, "rename", arguments, parent, new_parent)

cdef void on_link(R req, N inode, N parent, const char *name) noexcept:
    dispatch(req, "link", (id_of(inode), id_of(parent), name), parent)

cdef void on_open(R req, N inode, F *info) noexcept:
    dispatch(req, "open", (id_of(inode), info.flags))

cdef void on_create(R req, N parent, const char *name, mode_t mode, F *info) noexcept:
    dispatch(req, "create", (id_of(parent), name, mode, info.flags))

cdef void on_read(R req, N inode, size_t size, off_t offset, F *info) noexcept:
    dispatch(req, "read", (info.fh, offset, size))

cdef void on_write(R req, N inode, const char *data, size_t size, off_t offset, F *info) noexcept:
    try:
        kept = (<Session>fuse_req_userdata(req)).keep(data, size)
    except MemoryError:
        fuse_reply_err(req, ENOMEM)
    else:
        dispatch(req, "write", (info.fh, offset, kept, info.flags, info.writepage))

cdef void on_flush(R req, N inode, F *info) noexcept:
    dispatch(req, "flush", (info.fh, info.lock_owner))

cdef void on_release(R req, N inode, F *info) noexcept:
    dispatch(req, "release", (info.fh, info.lock_owner if info.flock_release else None))

cdef void on_fsync(R req, N inode, int data_only, F *info) noexcept:
    dispatch(req, "fsync", (info.fh,))

cdef void on_fallocate(R req, N inode, int mode, off_t offset, off_t length, F *info) noexcept:
    dispatch(req, "fallocate", (info.fh, mode, offset, length))

cdef void on_lseek(R req, N inode, off_t offset, int whence, F *info) noexcept:
    dispatch(req, "lseek", (info.fh, offset, whence))

cdef void on_opendir(R req, N inode, F *info) noexcept:
    dispatch(req, "opendir", (id_of(inode),), inode)

cdef void on_readdir(R req, N inode, size_t size, off_t offset, F *info) noexcept:
    dispatch(req, "readdir", (info.fh, offset, size))

cdef void on_readdirplus(R req, N inode, size_t size, off_t offset, F *info) noexcept:
    dispatch(req, "readdirplus", (info.fh, offset, size))

cdef void on_releasedir(R req, N inode, F *info) noexcept:
    dispatch(req, "releasedir", (info.fh,))

cdef void on_statfs(R req, N inode) noexcept:
    dispatch(req, "statfs", ())

cdef void on_setxattr(
    R req, N inode, const char *name, const char *value, size_t size, int flags
) noexcept:
    dispatch(req, "setxattr", (id_of(inode), name, value[:size], flags))

cdef void on_getxattr(R req, N inode, const char *name, size_t size) noexcept:
    dispatch(req, "getxattr", (id_of(inode), name, size))

cdef void on_listxattr(R req, N inode, size_t size) noexcept:
    dispatch(req, "listxattr", (id_of(inode), size))

cdef void on_removexattr(R req, N inode, const char *name) noexcept:
    dispatch(req, "removexattr", (id_of(inode), name))

cdef void on_getlk(R req, N inode, F *info, struct_flock *lock) noexcept:
    dispatch(req, "getlk", (info.fh, info.lock_owner, lock.l_type, lock.l_start, lock.l_len))

cdef void on_setlk(R req, N inode, F *info, struct_flock *lock, int wait) noexcept:
    dispatch(
        req,
        "setlk",
        (info.fh, info.lock_owner, lock.l_type, lock.l_start, lock.l_len, lock.l_pid, wait != 0),
    )

cdef void on_flock(R req, N inode, F *info, int operation) noexcept:
    dispatch(req, "flock", (info.fh, info.lock_owner, operation))


cdef fuse_lowlevel_ops callbacks_for(dict handlers):
    cdef fuse_lowlevel_ops table
    memset(&table, 0, sizeof(table))
    table.init = on_init
    if "lookup" in handlers: table.lookup = on_lookup
    if "getattr" in handlers: table.getattr = on_getattr
    if "setattr" in handlers: table.setattr = on_setattr
    if "readlink" in handlers: table.readlink = on_readlink
    if "mknod" in handlers: table.mknod = on_mknod
    if "mkdir" in handlers: table.mkdir = on_mkdir
    if "unlink" in handlers: table.unlink = on_unlink
    if "rmdir" in handlers: table.rmdir = on_rmdir
    if "symlink" in handlers: table.symlink = on_symlink
    if "rename" in handlers: table.rename = on_rename
    if "link" in handlers: table.link = on_link
    if "open" in handlers: table.open = on_open
    if "create" in handlers: table.create = on_create
    if "read" in handlers: table.read = on_read
    if "write" in handlers: table.write = on_write
    if "flush" in handlers: table.flush = on_flush
    if "release" in handlers: table.release = on_release
    if "fsync" in handlers: table.fsync = on_fsync
    if "fallocate" in handlers: table.fallocate = on_fallocate
    if "lseek" in handlers: table.lseek = on_lseek
    if "opendir" in handlers: table.opendir = on_opendir
    if "readdir" in handlers: table.readdir = on_readdir
    if "readdirplus" in handlers: table.readdirplus = on_readdirplus
    if "releasedir" in handlers: table.releasedir = on_releasedir
    if "statfs" in handlers: table.statfs = on_statfs
    if "setxattr" in handlers: table.setxattr = on_setxattr
    if "getxattr" in handlers: table.getxattr = on_getxattr
    if "listxattr" in handlers: table.listxattr = on_listxattr
    if "removexattr" in handlers: table.removexattr = on_removexattr
    if "getlk" in handlers: table.getlk = on_getlk
    if "setlk" in handlers: table.setlk = on_setlk
    if "flock" in handlers: table.flock = on_flock
    return table
