"""python -m tests.fuse.random_data --operations 100000 --seed 1"""

import ctypes
import mmap
import os

from tests.fuse.seeded import Tester, main, outcome

KIB = 1 << 10
PAGE = mmap.PAGESIZE
# For each file, its chunk size and how far operations reach. Small chunks put many boundaries
# into few bytes; the other file is long enough for read-ahead.
FILES = {"small/file": (64 * KIB, 400 * KIB), "file": (1024 * KIB, 2200 * KIB)}
KEEP_SIZE, PUNCH_HOLE = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate64.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def fallocate(descriptor, mode, offset, length):
    if _libc.fallocate64(descriptor, mode, offset, length):
        raise OSError(ctypes.get_errno(), "fallocate")


def size_of(descriptor):
    return os.fstat(descriptor).st_size


def _mapped(descriptor, offset, length, access):
    start = offset - offset % PAGE
    return mmap.mmap(descriptor, offset + length - start, offset=start, access=access)


def read_mapped(descriptor, offset, length):
    with _mapped(descriptor, offset, length, mmap.ACCESS_READ) as mapping:
        return mapping[offset % PAGE :]


def write_mapped(descriptor, offset, data):
    with _mapped(descriptor, offset, len(data), mmap.ACCESS_WRITE) as mapping:
        mapping[offset % PAGE :] = data
        mapping.flush()


def append_elsewhere(descriptor, data):
    with open(f"/proc/self/fd/{descriptor}", "ab", buffering=0) as file:
        return file.write(data)


def drop_pages(descriptor):
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class RandomData(Tester):
    """Random writes, truncates, holes and mappings on two mounts, against a local file."""

    weights = {  # noqa: RUF012
        "write": 26,
        "read": 24,
        "map_read": 10,
        "map_write": 6,
        "truncate": 6,
        "punch": 5,
        "allocate": 2,
        "append": 2,
        "seek": 2,
        "sync": 2,
        "forget": 3,
        "read_all": 2,
        "reopen": 10,
    }

    def __init__(self, *arguments):
        super().__init__(*arguments)
        for root in (self.mounts[0], self.local):
            (root / "small").mkdir()
        self.cluster.run("layout", f"/{self.mounts[0].name}/small", "--chunk-size", "64KiB")
        # No zeros, so that neither a lost write nor a missing hole can pass for the other.
        self._noise = self.chance.randbytes(2048 * KIB).replace(b"\0", b"\1")
        self._side = 0
        self._pair = ()
        self._idle = {}
        self.reopen()

    def write(self):
        offset, length = self._range()
        self._both(os.pwrite, self._data(length), offset)

    def read(self):
        offset, length = self._range()
        self._both(os.pread, length, offset)

    def read_all(self):
        self._both(os.pread, size_of(self._pair[1]) + 1, 0)

    def map_read(self):
        offset, length = self._range_inside()
        if length:
            self._both(read_mapped, offset, length)

    def map_write(self):
        offset, length = self._range_inside()
        if length:
            self._both(write_mapped, offset, self._data(length))

    def truncate(self):
        self._both(os.ftruncate, self._offset())

    def punch(self):
        self._both(fallocate, PUNCH_HOLE | KEEP_SIZE, *self._range())

    def allocate(self):
        self._both(fallocate, self.chance.choice((0, KEEP_SIZE)), *self._range())

    def append(self):
        self._both(append_elsewhere, self._data(self.chance.randint(1, 3 * PAGE)))

    def sync(self):
        self._both(os.fsync)

    def forget(self):
        self._both(drop_pages)

    def seek(self):
        """File systems may differ in where they see holes, but none may skip data."""
        ours, local = self._pair
        offset, size = self._offset(), size_of(local)
        self.note("seek", offset)
        hole, data = (outcome(os.lseek, ours, offset, to) for to in (os.SEEK_HOLE, os.SEEK_DATA))
        if offset >= size:
            self.compare((hole, data), ("ENXIO", "ENXIO"))
            return
        data = size if data == "ENXIO" else data
        self.compare(min(hole, data) == offset < max(hole, data) <= size, True)
        self.compare(bytes(data - offset), os.pread(local, data - offset, offset))

    def reopen(self):
        """Mostly on the other mount, and now and then leaving a reader open on this one."""
        for descriptor in self._pair:
            os.close(descriptor)
        self._pair = ()
        self._side ^= self.chance.random() < 0.85
        name = self.chance.choices(list(FILES), (5, 1))[0]
        self._chunk_bytes, self._reach = FILES[name]
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC * (self.chance.random() < 0.03)
        self.note("open", name, "on", "AB"[self._side], f"flags={flags:#o}")
        path = self.mounts[self._side] / name
        self._pair = os.open(path, flags), os.open(self.local / name, flags)
        self.compare(*map(size_of, self._pair))
        if self.chance.random() < 0.1:
            self.note("an idle reader", "goes" if path in self._idle else "comes")
            if path in self._idle:
                os.close(self._idle.pop(path))
            else:
                self._idle[path] = os.open(path, os.O_RDONLY)

    def finish(self):
        self.sync()
        for name in FILES:
            for root in self.mounts:
                self.note("read", root / name)
                self.compare(*(outcome((each / name).read_bytes) for each in (root, self.local)))

    def close(self):
        for descriptor in (*self._pair, *self._idle.values()):
            os.close(descriptor)

    def _both(self, call, *arguments):
        shown = (f"<{len(each)} bytes>" if isinstance(each, bytes) else each for each in arguments)
        self.note(call.__name__, *shown)
        ours, local = self._pair
        self.compare(outcome(call, ours, *arguments), call(local, *arguments))
        if self.chance.random() < 0.1:  # Not always: a stat would mend a wrong size in the kernel.
            self.note("fstat")
            self.compare(size_of(ours), size_of(local))

    def _offset(self):
        """Anywhere, or beside the edge of a page, a chunk or the file."""
        offset = self.chance.randrange(self._reach)
        edges = offset - offset % PAGE, offset - offset % self._chunk_bytes, size_of(self._pair[1])
        edge = min(self.chance.choice((offset, offset, *edges)), self._reach)
        return max(edge + self.chance.choice((0, 0, -1, 1, -700)), 0)

    def _range(self):
        most = self.chance.choices((16, 2 * PAGE, 40 * KIB, self._reach // 2), (3, 8, 4, 1))[0]
        length = self.chance.randint(1, most)
        return self._offset(), self.chance.choice((length, length, length + -length % PAGE))

    def _range_inside(self):
        offset, length = self._range()
        size = size_of(self._pair[1])
        offset = offset % size if size else 0
        return offset, min(length, size - offset)

    def _data(self, length):
        start = self.chance.randrange(len(self._noise) - length)
        return self._noise[start : start + length]


if __name__ == "__main__":
    main(RandomData, __spec__)
