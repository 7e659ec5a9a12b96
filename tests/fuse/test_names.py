import ctypes
import errno
import os
import socket
import stat

import pytest

NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4
AT_FDCWD = -100


def rename_with(flags, source, target):
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.renameat2(AT_FDCWD, bytes(source), AT_FDCWD, bytes(target), flags)
    return ctypes.get_errno() if failed else 0


def errno_of(call, *arguments):
    with pytest.raises(OSError) as caught:
        call(*arguments)
    return caught.value.errno


def test_directories_come_and_go_and_count_their_links(a, b):
    (a / "outer/inner").mkdir(parents=True)
    assert (b / "outer").stat().st_nlink == 3
    assert errno_of(os.mkdir, b / "outer") == errno.EEXIST
    assert errno_of(os.rmdir, b / "outer") == errno.ENOTEMPTY
    (b / "outer/inner").rmdir()
    (a / "outer").rmdir()
    assert os.listdir(b) == []


def test_hard_links_share_one_file(a, b):
    (a / "one").write_bytes(b"shared")
    os.link(a / "one", a / "two")
    assert (b / "two").stat().st_nlink == 2
    assert (b / "one").samefile(b / "two")
    (b / "one").unlink()
    assert (a / "two").stat().st_nlink == 1
    assert (a / "two").read_bytes() == b"shared"


def test_symbolic_links_keep_their_target_and_may_be_hard_linked(a, b):
    (a / "file").write_bytes(b"found")
    (a / "link").symlink_to("./file")
    os.link(a / "link", a / "again", follow_symlinks=False)
    assert os.readlink(b / "again") == "./file"
    assert (b / "link").lstat().st_size == len("./file")
    assert (b / "link").read_bytes() == b"found"


def test_fifos_sockets_and_plain_nodes_are_made(a, b, monkeypatch):
    os.mkfifo(a / "fifo", 0o600)
    os.mknod(a / "plain", stat.S_IFREG | 0o600)
    monkeypatch.chdir(a)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert (b / "fifo").stat().st_mode == stat.S_IFIFO | 0o600
    assert (b / "socket").is_socket()
    (b / "plain").write_bytes(b"usable")
    assert (a / "plain").read_bytes() == b"usable"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root makes device nodes")
def test_a_device_node_keeps_its_numbers(a, b):
    os.mknod(a / "device", stat.S_IFCHR | 0o600, os.makedev(240, 70000))
    assert (b / "device").stat().st_rdev == os.makedev(240, 70000)


def test_names_are_any_bytes_up_to_255(a, b):
    names = [b"\xff\xfe", b"line\nbreak", b" ", b"x" * 255]
    for name in names:
        (a / os.fsdecode(name)).write_bytes(name)
    assert sorted(os.listdir(bytes(b))) == sorted(names)
    assert errno_of(os.mkdir, a / ("x" * 256)) == errno.ENAMETOOLONG
    assert errno_of(os.stat, a / ("x" * 256)) == errno.ENAMETOOLONG


def test_rename_replaces_refuses_or_exchanges_as_asked(a, b):
    (a / "one").write_bytes(b"1")
    (a / "two").write_bytes(b"2")
    assert rename_with(NOREPLACE, a / "one", a / "two") == errno.EEXIST
    assert rename_with(WHITEOUT, a / "one", a / "two") in (errno.EINVAL, errno.EPERM)
    assert rename_with(EXCHANGE, a / "one", a / "two") == 0
    assert ((b / "one").read_bytes(), (b / "two").read_bytes()) == (b"2", b"1")
    (a / "one").rename(a / "two")
    assert os.listdir(b) == ["two"]
    assert (b / "two").read_bytes() == b"2"


def test_mode_and_nanosecond_times_are_kept(a, b):
    (a / "file").touch()
    (a / "file").chmod(0o1640)
    os.utime(a / "file", ns=(-1_500_000_001, 4_000_000_000_123_456_789))
    found = (b / "file").stat()
    assert stat.S_IMODE(found.st_mode) == 0o1640
    assert (found.st_atime_ns, found.st_mtime_ns) == (-1_500_000_001, 4_000_000_000_123_456_789)


def test_a_time_set_on_an_open_file_outlasts_its_unsent_writes(a, b):
    with open(a / "file", "wb", buffering=0) as file:
        file.write(b"as cp -p and tar do")
        os.utime(file.fileno(), ns=(5, 7))
    assert (b / "file").stat().st_mtime_ns == (a / "file").stat().st_mtime_ns == 7


def test_statfs_reports_the_clusters_space(a):
    figures = os.statvfs(a)
    assert 0 < figures.f_bavail <= figures.f_blocks
    assert figures.f_namemax == 255
