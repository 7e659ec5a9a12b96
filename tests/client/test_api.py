"""The calls by path, beyond what the comparison with a local directory covers."""

import errno
import fcntl
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import emberfs
from emberfs import aio
from emberfs.client.api import listing
from tests.client.checks import raises

BLOCK = 4096


def test_the_asyncio_client_has_every_call():
    assert {n for n in dir(emberfs.Client) if n[0] != "_"} == {
        n for n in dir(aio.Client) if n[0] != "_"
    }
    assert {n for n in dir(aio.File) if n[0] != "_"} <= set(dir(emberfs.File))


def test_bytes_paths_give_bytes_names(fs, home):
    raw = os.fsencode(home)
    fs.symlink(b"\xff", raw + b"/\xfe")
    assert (fs.listdir(raw), fs.listdir(home)) == ([b"\xfe"], ["\udcfe"])
    assert [os.fspath(entry) for entry in fs.scandir(raw)] == [raw + b"/\xfe"]
    assert fs.readlink(raw + b"/\xfe") == b"\xff"
    assert raises(OSError, fs.stat, raw + b"/\xfe").value.filename == raw + b"/\xfe"


def test_bad_paths_are_refused_as_os_does(fs, home):
    raises(FileNotFoundError, fs.rmtree, "")
    raises(ValueError, fs.mkdir, f"{home}/a\0b")
    raises(TypeError, fs.stat, 3)
    for path in (home / ("n" * 256), "n/" * 100_000):
        assert raises(OSError, fs.mkdir, path).value.errno == errno.ENAMETOOLONG
    assert not fs.exists("") and not fs.exists("\0")


def test_new_files_obey_the_umask_of_the_moment(fs, home):
    before = os.umask(0o027)
    try:
        fs.makedirs(home / "a/b", 0o707)
        fs.open(home / "f", "x").close()
        fs.write_files({home / "g": b""})
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(fs.stat(home / name).st_mode) for name in ("a", "a/b", "f", "g")]
    assert modes == [0o750, 0o700, 0o640, 0o640]
    raises(FileExistsError, fs.makedirs, home / "a/b")
    raises(FileExistsError, fs.makedirs, home / "f", exist_ok=True)
    raises(FileExistsError, fs.rename, home / "f", home / "g", overwrite=False)


def test_times_and_owners_are_kept(fs, home):
    fs.utime(home, (-1.25, 1.5))
    fs.chown(home, -1, os.getegid())
    found = fs.stat(home)
    assert (found.st_atime_ns, found.st_mtime, found[stat.ST_MTIME]) == (-1_250_000_000, 1.5, 1)
    assert (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
    fs.utime(home)
    assert fs.stat(home).st_mtime > 1e9


def test_layouts_are_inherited_and_space_is_reported(fs, home):
    fs.set_layout(home, stripe=2)
    fs.write_files({home / "f": b""})
    assert fs.layout(home / "f") == emberfs.Layout(64 << 10, 2, 3)
    for bad in ({"replicas": 0}, {"replicas": 4}, {"chunk_bytes": 5000}, {"stripe": 1 << 40}):
        assert raises(OSError, fs.set_layout, home, **bad).value.errno == errno.EINVAL
    space = fs.statvfs()
    assert 0 < space.f_bavail <= space.f_bfree <= space.f_blocks


def test_a_listing_survives_removals_and_a_rename(fs, home, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_ENTRIES", 3)
    fs.mkdir(home / "d")
    fs.write_files({home / "d" / name: b"" for name in "abcdefgh"})
    seen = []
    with fs.scandir(home / "d") as entries:
        fs.rename(home / "d", home / "e")
        for entry in entries:
            seen.append(entry.name)
            fs.remove(home / "e" / entry.name)
    assert seen == list("abcdefgh")
    raises(FileNotFoundError, fs.scandir, home / "d")


def test_entries_follow_links_and_walk_does_so_on_request(fs, home):
    fs.makedirs(home / "d/e")
    fs.symlink("d", home / "link")
    fs.symlink("absent", home / "broken")
    broken, _, link = fs.scandir(home)
    assert (link.is_dir(), link.is_dir(follow_symlinks=False)) == (True, False)
    assert link.stat().st_ino == fs.stat(home / "d").st_ino != link.inode()
    assert broken.is_symlink() and not broken.is_file()
    raises(FileNotFoundError, broken.stat)

    def visited(**options):
        return [os.path.relpath(path, home) for path, _, _ in fs.walk(home, **options)]

    assert visited(topdown=False) == ["d/e", "d", "."]
    assert visited(followlinks=True) == [".", "d", "d/e", "link", "link/e"]
    assert len([directories.clear() for _, directories, _ in fs.walk(home)]) == 1
    errors = []
    assert not list(fs.walk(home / "absent", onerror=errors.append))
    assert [error.errno for error in errors] == [errno.ENOENT]


def test_extended_attributes_work_as_in_os(fs, other, home):
    fs.setxattr(home, "user.a", b"one")
    fs.setxattr(home, b"user.b", b"")
    raises(FileExistsError, fs.setxattr, home, "user.a", b"two", os.XATTR_CREATE)
    assert (other.listxattr(home), other.getxattr(home, "user.a")) == (["user.a", "user.b"], b"one")
    fs.removexattr(home, "user.a")
    error = raises(OSError, other.getxattr, home, "user.a").value
    assert (error.errno, error.filename) == (errno.ENODATA, str(home))
    assert raises(OSError, fs.getxattr, home, "u" * 99_999).value.errno == errno.ERANGE
    assert raises(OSError, fs.setxattr, home, "user.a", bytes(1 << 20)).value.errno == (errno.E2BIG)


def test_holes_can_be_made_and_found(fs, home):
    with fs.open(home / "f", "w+b") as file:
        file.write(b"x" * 40 * BLOCK)
        file.allocate(0, 10)
        file.allocate(0, 50 * BLOCK)
        file.seek(0)
        assert file.read(1) == b"x"
        file.punch(BLOCK, 30 * BLOCK)
        assert file.read(BLOCK)[-2:] == b"x\0"
        assert file.seek(0, os.SEEK_HOLE) == file.tell() == BLOCK
        assert file.seek(BLOCK, os.SEEK_DATA) == 31 * BLOCK
        assert raises(OSError, file.seek, 40 * BLOCK, os.SEEK_DATA).value.errno == errno.ENXIO
        file.fsync()
        assert (file.stat().st_size, file.stat().st_blocks * 512) == (50 * BLOCK, 10 * BLOCK)


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_carries_buffered_writes_to_the_next_holder(fs, other, home, call):
    fs.write_files({home / "counter": b"0"})

    def count(client):
        with client.open(home / "counter", "r+b") as file:
            for _ in range(8):
                file.seek(0)
                file.peek()
                getattr(file, call)(fcntl.LOCK_EX)
                number = int(file.read(20))
                file.seek(0)
                file.write(b"%d" % (number + 1))
                getattr(file, call)(fcntl.LOCK_UN)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, [fs, fs, other]))
    assert fs.read_files([home / "counter"]) == [b"24"]


def test_a_taken_lock_is_refused_until_its_file_closes(fs, other, home):
    with fs.open(home / "f", "w+b") as first, other.open(home / "f", "r+b") as second:
        first.flock(fcntl.LOCK_EX)
        first.lockf(fcntl.LOCK_EX, 10, 5)
        raises(BlockingIOError, second.flock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        raises(TimeoutError, second.flock, fcntl.LOCK_SH, timeout=0.05)
        raises(BlockingIOError, second.lockf, fcntl.LOCK_SH | fcntl.LOCK_NB, -1, 15)
        second.lockf(fcntl.LOCK_EX | fcntl.LOCK_NB, 0, 15)
        raises(ValueError, second.flock, fcntl.LOCK_SH | fcntl.LOCK_EX)
        first.close()
        second.flock(fcntl.LOCK_EX | fcntl.LOCK_NB)
