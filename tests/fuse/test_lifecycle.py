import contextlib
import errno
import mmap
import os
import signal
import subprocess
import sys

import pytest

from emberfs.errors import SetupError
from emberfs.fuse import mountpoint
from emberfs.fuse.mount import run
from emberfs.fuse.options import MountOptions
from tests.support.mount import require_fuse


def refusal(path):
    with pytest.raises(SetupError) as caught:
        run(path, ["127.0.0.1:1"], "token", MountOptions(), on_ready=pytest.fail)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_open_files_and_unmounts(a, mount_with, number):
    with mount_with() as mount, mount.deadline():
        descriptor = os.open(mount.path / a.name / "file", os.O_RDWR | os.O_CREAT)
        os.write(descriptor, b"...er synced")
        mapping = mmap.mmap(descriptor, 0)
        mapping[:3] = b"nev"
        mount.process.send_signal(number)
        assert mount.process.wait(60) == 0
        assert not mount.mounted()
        mapping.close()
        with contextlib.suppress(OSError):
            os.close(descriptor)
    assert (a / "file").read_bytes() == b"never synced"


def test_unmounting_ends_the_process(mount_with):
    with mount_with() as mount, mount.deadline():
        os.listdir(mount.path)
        subprocess.run(["fusermount3", "-u", mount.path], check=True, timeout=60)
        assert mount.process.wait(60) == 0


def test_a_read_only_mount_reads_and_refuses_changes(a, mount_with):
    (a / "file").write_bytes(b"data")
    with mount_with("--read-only") as mount, mount.deadline():
        assert (mount.path / a.name / "file").read_bytes() == b"data"
        with pytest.raises(OSError) as caught:
            (mount.path / a.name / "file").unlink()
    assert caught.value.errno == errno.EROFS


def test_a_cached_name_of_a_removed_file_does_not_swallow_writes(a, mount_with):
    (a / "file").write_bytes(b"old")
    with mount_with("--cache-seconds", "600") as mount, mount.deadline():
        cached = mount.path / a.name / "file"
        assert cached.read_bytes() == b"old"
        (a / "file").unlink()
        cached.write_bytes(b"new")
    assert (a / "file").read_bytes() == b"new"


def test_a_stale_mount_point_says_how_to_clear_it(mount_with):
    with mount_with() as mount, mount.deadline():
        assert "already mounted" in refusal(mount.path)
        mount.process.kill()
        mount.process.wait(60)
        subprocess.run(refusal(mount.path).split("`")[1], shell=True, check=True, timeout=60)
        assert not mount.mounted()


def test_a_bad_mount_point_gets_one_line(tmp_path):
    require_fuse()
    (tmp_path / "file").touch()
    assert "does not exist" in refusal(tmp_path / "no\nsuch\x1b[2J")
    assert "not a directory" in refusal(tmp_path / "file")


def test_a_missing_device_gets_one_line(tmp_path, monkeypatch):
    require_fuse()
    monkeypatch.setattr(mountpoint, "DEVICE", str(tmp_path / "fuse"))
    assert "modprobe fuse" in refusal(tmp_path)


def test_a_build_without_libfuse_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "emberfs.fuse._libfuse", None)
    assert "libfuse3-dev" in refusal(tmp_path)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_a_senseless_cache_time_is_refused(seconds):
    with pytest.raises(SetupError, match="--cache-seconds"):
        MountOptions(cache_seconds=seconds)
