"""The binding and the dispatcher on a real mount, with handlers that echo or fail."""

import asyncio
import errno
import fcntl
import os
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberfs.runtime.buffers import allocate
from tests.support.mount import require_fuse

FILE = 2
LOCK = struct.Struct("hhqqi4x")


def stat_of(inode):
    from emberfs.fuse._libfuse import Stat

    mode = (stat.S_IFREG if inode == FILE else stat.S_IFDIR) | 0o777
    return Stat(inode, mode, 1, os.getuid(), os.getgid(), 0, 10_000, 4096, 0, 0, 0, 0, 0, 0)


@pytest.fixture
def using(tmp_path):
    """Mounts the handlers, and calls `program` on another thread with a descriptor of a file."""
    require_fuse()
    from emberfs.fuse._libfuse import Session
    from emberfs.fuse.dispatch import Dispatcher

    async def lookup(request, parent, name):
        request.reply_entry(stat_of(FILE), 60, 60)

    async def getattr(request, inode, handle):
        request.reply_stat(stat_of(inode), 60)

    def with_file(program):
        with open(tmp_path / "file", "r+b", buffering=0) as file:
            program(file.fileno())

    async def run(program, *handlers, **bare_handlers):
        session = Session(
            on_interrupt=print,
            allocate=allocate,
            enable=0,
            disable=0,
            max_write=1 << 20,
            max_background=16,
        )
        dispatcher = Dispatcher(session)
        named = {each.__name__: each for each in (lookup, getattr, *handlers)}
        entries = dispatcher.entries(named | bare_handlers)
        assert session.mount(bytes(tmp_path), "fsname=test", entries)
        try:
            dispatcher.listen()
            await asyncio.wait_for(asyncio.to_thread(with_file, program), 60)
        finally:
            dispatcher.stop()
            session.close()

    return run


async def test_a_request_gets_one_reply_however_its_handler_ends(using):
    async def getxattr(request, inode, name, size):
        await asyncio.sleep(0.001 if name.endswith(b".late") else 0)
        if name.startswith(b"user.refuse"):
            raise OSError(errno.EDQUOT, "refused")
        if name.startswith(b"user.crash"):
            raise KeyError(name)
        if name == b"user.twice":
            request.reply(errno.ENODATA)
            request.reply(errno.EPERM)

    def program(file):
        for name, expected in {
            "refuse": errno.EDQUOT,
            "refuse.late": errno.EDQUOT,
            "crash.late": errno.EIO,
            "silent": errno.EIO,
            "twice": errno.ENODATA,
        }.items():
            with pytest.raises(OSError) as caught:
                os.getxattr(file, f"user.{name}")
            assert caught.value.errno == expected
        with pytest.raises(OSError) as caught:
            os.listxattr(file)
        assert caught.value.errno == errno.EIO

    await using(program, getxattr, listxattr=lambda *dropped: None)


async def test_a_written_payload_is_not_overwritten_by_later_requests(using):
    payloads = [bytes([number]) * size for number, size in enumerate((1 << 19, 900_000, 5) * 2)]
    kept = []

    async def write(request, handle, offset, data, flags, mapped):
        kept.append(data)
        request.reply_written(len(data))

    await using(lambda file: [os.pwrite(file, payload, 0) for payload in payloads], write)
    assert kept == payloads


async def test_a_large_reply_keeps_its_buffer_until_it_is_written(using):
    """Each buffer returns to the pool as its handler ends, and the next handler fills it anew."""
    sizes = (4096, 128 << 10, 768 << 10)

    async def open(request, inode, flags):
        request.reply_open(0, direct=True)

    async def read(request, handle, offset, size):
        await asyncio.sleep(0)
        data = allocate(size)
        data[:] = bytes([offset]) * size
        request.reply_data(data)

    def program(file):
        def is_right(number):
            size = sizes[number % len(sizes)]
            return os.pread(file, size, number) == bytes([number]) * size

        with ThreadPoolExecutor(24) as pool:
            assert all(pool.map(is_right, range(256)))

    await using(program, open, read)


async def test_attributes_locks_and_seeks_carry_their_arguments_both_ways(using):
    heard = []

    def recorder(name, skipped):
        def record(request, *arguments):
            heard.append((name, *arguments[skipped:]))
            request.reply()

        return record

    async def listxattr(request, inode, size):
        names = b"user.long" * 40 + b"\0"
        if 0 < size < len(names):
            raise OSError(errno.ERANGE, "too small")
        request.reply_data(names) if size else request.reply_xattr_size(len(names))

    async def getlk(request, handle, owner, kind, start, length):
        request.reply_lock(kind, start + 1, length + 1, 0)

    async def lseek(request, handle, offset, whence):
        request.reply_offset(offset + whence)

    def program(file):
        os.setxattr(file, "user.name", b"a\0b", os.XATTR_CREATE)
        os.removexattr(file, "user.name")
        fcntl.lockf(file, fcntl.LOCK_SH, 7, 3)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert os.listxattr(file) == ["user.long" * 40]
        found = fcntl.fcntl(file, fcntl.F_GETLK, LOCK.pack(fcntl.F_WRLCK, 0, 10, 20, 0))
        assert LOCK.unpack(found)[:4] == (fcntl.F_WRLCK, 0, 11, 21)
        assert os.lseek(file, 100, os.SEEK_HOLE) == 100 + os.SEEK_HOLE

    skipped = {"setxattr": 1, "removexattr": 1, "setlk": 2, "flock": 2}
    recorders = {name: recorder(name, count) for name, count in skipped.items()}
    await using(program, listxattr, getlk, lseek, **recorders)
    assert heard[:4] == [
        ("setxattr", b"user.name", b"a\0b", os.XATTR_CREATE),
        ("removexattr", b"user.name"),
        ("setlk", fcntl.F_RDLCK, 3, 7, os.getpid(), True),
        ("flock", fcntl.LOCK_EX | fcntl.LOCK_NB),
    ]
