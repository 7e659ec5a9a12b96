# The part of libfuse3's low-level API that the binding uses.

from libc.stdint cimport uint64_t
from posix.stat cimport struct_stat
from posix.types cimport dev_t, gid_t, mode_t, off_t, pid_t, uid_t

cdef extern from *:
    """
    #define FUSE_USE_VERSION 35
    #include <fuse_lowlevel.h>
    """
    ctypedef uint64_t fuse_ino_t
    struct fuse_req
    struct fuse_session
    ctypedef fuse_req *fuse_req_t

    struct struct_flock "flock":
        short l_type, l_whence
        off_t l_start, l_len
        pid_t l_pid

    struct struct_statvfs "statvfs":
        uint64_t f_bsize, f_frsize, f_blocks, f_bfree, f_bavail
        uint64_t f_files, f_ffree, f_favail, f_namemax

    struct fuse_args:
        int argc
        char **argv
        int allocated

    struct fuse_buf:
        size_t size
        void *mem

    struct fuse_bufvec:
        size_t count

    struct fuse_ctx:
        uid_t uid
        gid_t gid
        pid_t pid

    struct fuse_conn_info:
        unsigned max_write, capable, want, max_background, congestion_threshold

    struct fuse_entry_param:
        fuse_ino_t ino
        struct_stat attr
        double attr_timeout, entry_timeout

    struct fuse_file_info:
        int flags
        bint writepage, direct_io, keep_cache, flock_release
        uint64_t fh, lock_owner

    ctypedef fuse_req_t R "fuse_req_t"
    ctypedef fuse_ino_t N "fuse_ino_t"
    ctypedef fuse_file_info F "struct fuse_file_info"

    struct fuse_lowlevel_ops:
        void (*init)(void *, fuse_conn_info *) noexcept
        void (*lookup)(R, N, const char *) noexcept
        void (*getattr)(R, N, F *) noexcept
        void (*setattr)(R, N, struct_stat *, int, F *) noexcept
        void (*readlink)(R, N) noexcept
        void (*mknod)(R, N, const char *, mode_t, dev_t) noexcept
        void (*mkdir)(R, N, const char *, mode_t) noexcept
        void (*unlink)(R, N, const char *) noexcept
        void (*rmdir)(R, N, const char *) noexcept
        void (*symlink)(R, const char *, N, const char *) noexcept
        void (*rename)(R, N, const char *, N, const char *, unsigned) noexcept
        void (*link)(R, N, N, const char *) noexcept
        void (*open)(R, N, F *) noexcept
        void (*create)(R, N, const char *, mode_t, F *) noexcept
        void (*read)(R, N, size_t, off_t, F *) noexcept
        void (*write)(R, N, const char *, size_t, off_t, F *) noexcept
        void (*flush)(R, N, F *) noexcept
        void (*release)(R, N, F *) noexcept
        void (*fsync)(R, N, int, F *) noexcept
        void (*fallocate)(R, N, int, off_t, off_t, F *) noexcept
        void (*lseek)(R, N, off_t, int, F *) noexcept
        void (*opendir)(R, N, F *) noexcept
        void (*readdir)(R, N, size_t, off_t, F *) noexcept
        void (*readdirplus)(R, N, size_t, off_t, F *) noexcept
        void (*releasedir)(R, N, F *) noexcept
        void (*statfs)(R, N) noexcept
        void (*setxattr)(R, N, const char *, const char *, size_t, int) noexcept
        void (*getxattr)(R, N, const char *, size_t) noexcept
        void (*listxattr)(R, N, size_t) noexcept
        void (*removexattr)(R, N, const char *) noexcept
        void (*getlk)(R, N, F *, struct_flock *) noexcept
        void (*setlk)(R, N, F *, struct_flock *, int) noexcept
        void (*flock)(R, N, F *, int) noexcept

    enum:
        FUSE_SET_ATTR_MODE, FUSE_SET_ATTR_UID, FUSE_SET_ATTR_GID, FUSE_SET_ATTR_SIZE
        FUSE_SET_ATTR_ATIME, FUSE_SET_ATTR_MTIME, FUSE_SET_ATTR_ATIME_NOW, FUSE_SET_ATTR_MTIME_NOW
        FUSE_CAP_AUTO_INVAL_DATA, FUSE_CAP_EXPLICIT_INVAL_DATA, FUSE_CAP_HANDLE_KILLPRIV
        FUSE_CAP_CACHE_SYMLINKS

    int fuse_opt_add_arg(fuse_args *, const char *)
    void fuse_opt_free_args(fuse_args *)

    fuse_session *fuse_session_new(fuse_args *, const fuse_lowlevel_ops *, size_t, void *)
    int fuse_session_mount(fuse_session *, const char *)
    int fuse_session_fd(fuse_session *)
    int fuse_session_exited(fuse_session *)
    void fuse_session_exit(fuse_session *)
    void fuse_session_process_buf(fuse_session *, const fuse_buf *)
    void fuse_session_unmount(fuse_session *)
    void fuse_session_destroy(fuse_session *)
    int fuse_lowlevel_notify_inval_inode(fuse_session *, N, off_t, off_t) nogil
    int fuse_lowlevel_notify_store(fuse_session *, N, off_t, fuse_bufvec *, int) nogil

    void *fuse_req_userdata(R)
    const fuse_ctx *fuse_req_ctx(R)
    int fuse_req_getgroups(R, int, gid_t *)
    void fuse_req_interrupt_func(R, void (*)(R, void *) noexcept, void *)

    int fuse_reply_err(R, int)
    int fuse_reply_entry(R, const fuse_entry_param *)
    int fuse_reply_create(R, const fuse_entry_param *, const F *)
    int fuse_reply_attr(R, const struct_stat *, double)
    int fuse_reply_open(R, const F *)
    int fuse_reply_write(R, size_t)
    int fuse_reply_buf(R, const char *, size_t) nogil
    int fuse_reply_statfs(R, const struct_statvfs *)
    int fuse_reply_xattr(R, size_t)
    int fuse_reply_lock(R, const struct_flock *)
    int fuse_reply_lseek(R, off_t)
    size_t fuse_add_direntry(R, char *, size_t, const char *, const struct_stat *, off_t)
    size_t fuse_add_direntry_plus(R, char *, size_t, const char *, const fuse_entry_param *, off_t)
