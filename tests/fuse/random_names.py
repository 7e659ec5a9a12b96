"""python -m tests.fuse.random_names --operations 100000 --seed 1"""

import ctypes
import os
import stat

from tests.fuse.seeded import Tester, main, outcome

NOREPLACE, EXCHANGE = 1, 2
AT_FDCWD = -100
NAMES = [b"a", b"b", b"A", b"\xff\xfe", b"two\nlines", b"-r *", "é".encode(), b"n" * 255]
ATTRIBUTES = [b"user.a", b"user.b", b"user.\xff"]
MAX_ENTRIES = 40
MAX_DEPTH = 3
MAX_HELD = 6

_libc = ctypes.CDLL(None, use_errno=True)


def rename_with(source, target, flags):
    if _libc.renameat2(AT_FDCWD, bytes(source), AT_FDCWD, bytes(target), flags):
        raise OSError(ctypes.get_errno(), "renameat2")


def facts(found):
    """Local file systems differ in a directory's size and links."""
    counts = () if stat.S_ISDIR(found.st_mode) else (found.st_nlink, found.st_size)
    return oct(found.st_mode), found.st_uid, found.st_gid, *counts


def lstat(path):
    return facts(os.lstat(path))


def follow(path):
    return facts(os.stat(path))


def listing(path):
    with os.scandir(path) as entries:
        return sorted((e.name, e.is_dir(follow_symlinks=False), e.is_symlink()) for e in entries)


def put(path, flags, mode, data):
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK | flags, mode), "wb", 0) as file:
        return file.write(data)


def get(path):
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)


def link(source, target):
    os.link(source, target, follow_symlinks=False)


def symlink(path, target):
    os.symlink(target, path)


def set_times(path, times):
    os.utime(path, ns=times, follow_symlinks=False)
    found = os.lstat(path)
    return found.st_atime_ns, found.st_mtime_ns


def attributes(path):
    names = os.listxattr(path)
    return {name: os.getxattr(path, name) for name in names if name.startswith("user.")}


def use_held(descriptor, mode, offset, data):
    if data:
        os.pwrite(descriptor, data, offset)
        os.fsync(descriptor)
    else:
        os.ftruncate(descriptor, offset)
    os.fchmod(descriptor, mode)  # Also ends the second for which fstat may lag.
    return facts(os.fstat(descriptor)), get(f"/proc/self/fd/{descriptor}")


def paths_below(root, below=b""):
    with os.scandir(root + below) as entries:
        found = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_directory in found:
        yield below + b"/" + name, is_directory
        if is_directory:
            yield from paths_below(root, below + b"/" + name)


def snapshot(root):
    tree, first_names = {}, {}
    for path, _ in paths_below(root):
        found = os.lstat(root + path)
        tree[path] = [facts(found), first_names.setdefault(found.st_ino, path)]
        if stat.S_ISLNK(found.st_mode):
            tree[path].append(os.readlink(root + path))
        else:
            tree[path].append(attributes(root + path))
        if stat.S_ISREG(found.st_mode):
            tree[path].append(get(root + path))
    return tree


class RandomNames(Tester):
    """Random namespace calls on two mounts by turns, against a local directory."""

    weights = {  # noqa: RUF012
        "create": 50,
        "mkdir": 25,
        "symlink": 15,
        "mkfifo": 4,
        "link": 20,
        "rename": 70,
        "unlink": 40,
        "rmdir": 20,
        "chmod": 15,
        "chown": 8,
        "utime": 8,
        "truncate": 10,
        "set_attribute": 20,
        "remove_attribute": 8,
        "look": 120,
        "hold": 10,
        "use_held": 20,
        "finish": 1,
    }

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # Each step of a path costs a call, so paths start at the directory itself.
        self._anchors = [os.open(root, os.O_PATH) for root in (*self.mounts, self.local)]
        *self._roots, self._local = (b"/proc/self/fd/%d" % each for each in self._anchors)
        self._side = 0
        self._held = []
        self._survey()

    def create(self):
        flags = self.chance.choice((0, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW))
        path = self._new() if self.chance.random() < 0.5 else self._old()
        self._change(put, [path], os.O_CREAT | flags, self._mode(), self._data())

    def mkdir(self):
        self._change(os.mkdir, [self._new()], self._mode())

    def symlink(self):
        # Never ".." or "/" first, which would lead out of the directory.
        target = b"/".join(self.chance.choices([*NAMES, b"."], k=self.chance.choice((1, 1, 2))))
        self._change(symlink, [self._new()], target)

    def mkfifo(self):
        self._change(os.mkfifo, [self._new()], self._mode())

    def link(self):
        self._change(link, [self._old(), self._new()])

    def rename(self):
        flags = self.chance.choice((0, 0, NOREPLACE, EXCHANGE))
        onto_old = self.chance.random() < (0.9 if flags == EXCHANGE else 0.3)
        self._change(rename_with, [self._old(), self._old() if onto_old else self._new()], flags)

    def unlink(self):
        self._change(os.unlink, [self._old()])

    def rmdir(self):
        self._change(os.rmdir, [self._old(self._directories[1:])])

    def chmod(self):
        self._both(os.chmod, [self._old()], self._mode())

    def chown(self):
        self._both(os.lchown, [self._old()], *self.chance.choices((-1, 0, 4001, 4002), k=2))

    def utime(self):
        times = tuple(self.chance.randrange(2 * 10**18) for _ in range(2))
        self._both(set_times, [self._old()], times)

    def truncate(self):
        self._both(os.truncate, [self._old()], self.chance.randrange(200))

    def set_attribute(self):
        flags = self.chance.choice((0, 0, os.XATTR_CREATE, os.XATTR_REPLACE))
        self._both(os.setxattr, [self._old()], self.chance.choice(ATTRIBUTES), self._data(), flags)

    def remove_attribute(self):
        self._both(os.removexattr, [self._old()], self.chance.choice(ATTRIBUTES))

    def look(self):
        call = self.chance.choice(
            (lstat, lstat, follow, get, get, listing, os.readlink, attributes)
        )
        self._both(call, [self._old(self._directories if call is listing else None)])

    def hold(self):
        """Keeps a file open while its names change and go."""
        path = self._old()
        if len(self._held) >= MAX_HELD:
            for descriptor in self._held.pop(self.chance.randrange(MAX_HELD)):
                os.close(descriptor)
        if os.path.isfile(self._local + path):
            roots = self._next_root(), self._local
            self._held.append([os.open(root + path, os.O_RDWR) for root in roots])
            self.note("AB"[self._side], "hold", path, "as", self._held[-1][0])

    def use_held(self):
        if self._held:
            pair = self.chance.choice(self._held)
            arguments = self._mode(), self.chance.randrange(200), self._data()
            self.note("use", pair[0], *arguments)
            self.compare(*(outcome(use_held, descriptor, *arguments) for descriptor in pair))

    def finish(self):
        self._both(snapshot, [b""])
        self._next_root()
        # By name: through its descriptor, the top directory's attributes may be a second old.
        root = os.fsencode(self.mounts[self._side])
        for path in self._directories:
            children = sum(other.rpartition(b"/")[0] == path for other in self._directories[1:])
            self.note("count the links of", path)
            self.compare(os.stat(root + path + b"/.").st_nlink, 2 + children)

    def close(self):
        for descriptors in (*self._held, self._anchors):
            for descriptor in descriptors:
                os.close(descriptor)

    def _both(self, call, paths, *arguments):
        roots = self._next_root(), self._local
        self.note("AB"[self._side], call.__name__, *paths, *arguments)
        ours, local = (outcome(call, *(r + path for path in paths), *arguments) for r in roots)
        self.compare(ours, local)
        return not isinstance(local, str)

    def _change(self, call, paths, *arguments):
        if self._both(call, paths, *arguments):
            self._survey()

    def _next_root(self):
        self._side ^= self.chance.random() < 0.8
        return self._roots[self._side]

    def _survey(self):
        found = list(paths_below(self._local))
        self._paths = [path for path, _ in found]
        self._directories = [b"", *(path for path, is_directory in found if is_directory)]

    def _old(self, among=None):
        """Mostly a path that exists."""
        if not self._paths or self.chance.random() < 0.08:
            return self._any()
        path = self.chance.choice(among or self._paths)
        return path + self.chance.choices((b"", b"/", b"/."), (40, 1, 1))[0]

    def _new(self):
        """Mostly a free name in a directory, while the tree is small."""
        if len(self._paths) >= MAX_ENTRIES:
            return self._old()
        if self.chance.random() < 0.1:
            return self._any()
        shallow = [path for path in self._directories if path.count(b"/") < MAX_DEPTH]
        return self.chance.choice(shallow) + b"/" + self.chance.choice(NAMES)

    def _any(self):
        return (
            self.chance.choice([b"", *self._paths])
            + b"/"
            + self.chance.choice([*NAMES, b"n" * 256])
        )

    def _mode(self):
        """Others than root must be able to look at everything afterwards."""
        return self.chance.randrange(0o10000) | (0o700 if os.geteuid() else 0)

    def _data(self):
        return self.chance.randbytes(self.chance.choice((0, 1, 40)))


if __name__ == "__main__":
    main(RandomNames, __spec__)
