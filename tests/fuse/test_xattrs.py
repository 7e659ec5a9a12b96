"""Extended attributes on two mounts."""

import errno
import os
import shutil
import subprocess

import pytest

LARGEST = bytes(range(256)) * 256


def errno_of(call, *arguments, **options):
    with pytest.raises(OSError) as caught:
        call(*arguments, **options)
    return caught.value.errno


def all_of(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_attributes_are_set_listed_and_removed_across_mounts(a, b):
    (a / "file").touch()
    assert all_of(b / "file") == {}
    before = (b / "file").stat()
    wanted = {"user.empty": b"", "user.large": LARGEST, "user.\udcff": b"\0"}
    for name, value in wanted.items():
        os.setxattr(a / "file", name, value, os.XATTR_CREATE)
    assert all_of(b / "file") == wanted
    after = (b / "file").stat()
    assert after.st_ctime_ns > before.st_ctime_ns and after.st_mtime_ns == before.st_mtime_ns
    assert errno_of(os.setxattr, b / "file", "user.empty", b"", os.XATTR_CREATE) == errno.EEXIST
    os.removexattr(b / "file", "user.empty")
    assert errno_of(os.getxattr, a / "file", "user.empty") == errno.ENODATA
    assert errno_of(os.setxattr, a / "file", "user.empty", b"", os.XATTR_REPLACE) == errno.ENODATA


def test_an_open_files_list_is_never_taken_from_an_earlier_lookup(a, b):
    with open(a / "file", "w") as file:
        (a / "file").stat()
        os.setxattr(b / "file", "user.new", b"")
        assert os.listxattr(file.fileno()) == ["user.new"]


def test_other_namespaces_are_unsupported(a):
    for name in ("trusted.note", "security.capability", "system.posix_acl_access"):
        assert errno_of(os.getxattr, a, name) in (errno.ENOTSUP, errno.ENODATA)
    assert errno_of(os.setxattr, a, "trusted.note", b"") in (errno.ENOTSUP, errno.EPERM)


@pytest.mark.parametrize("command", [["cp", "-a"], ["rsync", "-aX"]])
def test_copying_tools_carry_attributes_without_a_word(a, b, command):
    if not shutil.which(command[0]):
        pytest.skip(f"optional: {command[0]} is not installed")
    (a / "tree").mkdir()
    (a / "tree/file").write_text("data")
    (a / "tree/link").symlink_to("file")
    for path in ("tree", "tree/file"):
        os.setxattr(a / path, "user.origin", path.encode())
    done = subprocess.run([*command, f"{a}/tree/", b / "copy"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert all_of(a / "copy") == {"user.origin": b"tree"}
    assert all_of(a / "copy/file") == {"user.origin": b"tree/file"}
    assert not subprocess.run(["ls", "-l", a / "copy"], capture_output=True, check=True).stderr
