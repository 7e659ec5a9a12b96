"""A program that makes system calls for a test, as any user, with a directory as its root."""

import ctypes
import errno
import os
import pickle
import stat
import sys

AT_FDCWD = -100
libc = ctypes.CDLL(None, use_errno=True)


def checked(status):
    if status:
        raise OSError(ctypes.get_errno(), "")


def open_file(path, flags, mode):
    try:
        special = stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        special = False
    os.close(os.open(path, flags | os.O_NONBLOCK, mode))
    if special:
        raise OSError(errno.ENXIO, "meta has no pipe to put behind a FIFO")


def makedirs(path, mode, exist_ok):
    os.makedirs(path, mode, exist_ok)
    # For "broken_link/.", os.makedirs returns as if there were a directory.
    os.stat(path)


def describe(found):
    size = 0 if stat.S_ISDIR(found.st_mode) else found.st_size
    return found.st_mode, found.st_uid, found.st_gid, found.st_nlink, size


def dump(path="/"):
    found = os.lstat(path)
    rows = {path: (describe(found), found.st_ino, found.st_mtime_ns, found.st_ctime_ns)}
    if stat.S_ISDIR(found.st_mode):
        for name in os.listdir(path):
            rows |= dump(os.path.join(path, name))
    return rows


def has_fine_times():
    """Newer kernels give a file a new time stamp at every change that follows a stat."""
    times = {os.chmod("/", 0o777) or os.stat("/").st_ctime_ns for _ in range(100)}
    return len(times) == 100


CALLS = {
    "stat": lambda path, follow: describe(os.stat(path, follow_symlinks=follow)),
    "access": lambda path, bits: checked(libc.syscall(439, AT_FDCWD, path.encode(), bits, 0x200)),
    "list": lambda path: sorted(os.listdir(path)),
    "open": open_file,
    "mkdir": os.mkdir,
    "makedirs": makedirs,
    "mknod": os.mknod,
    "symlink": lambda path, target: os.symlink(target, path),
    "link": lambda path, source, follow: checked(
        libc.linkat(AT_FDCWD, source.encode(), AT_FDCWD, path.encode(), 0x400 * follow)
    ),
    "unlink": os.unlink,
    "rmdir": os.rmdir,
    "rename": lambda path, to, flags: checked(
        libc.renameat2(AT_FDCWD, path.encode(), AT_FDCWD, to.encode(), flags)
    ),
    "chmod": os.chmod,
    "chown": lambda path, uid, gid, follow: os.chown(path, uid, gid, follow_symlinks=follow),
    "truncate": os.truncate,
    "utime": lambda path, seconds: os.utime(path, seconds and (seconds, seconds)),
    "dump": dump,
    "has_fine_times": has_fine_times,
}


def main():
    os.chroot(sys.argv[1])
    os.chdir("/")
    os.umask(0)
    while sys.stdin.buffer.peek():
        (uid, gid, groups), name, arguments = pickle.load(sys.stdin.buffer)
        os.seteuid(0)
        os.setgroups(groups)
        os.setegid(gid)
        os.seteuid(uid)
        try:
            outcome = 0, CALLS[name](*arguments)
        except OSError as error:
            outcome = error.errno, None
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
