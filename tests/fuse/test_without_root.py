"""Mounting as an ordinary user, which a machine may or may not allow."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.nobody import NOBODY
from tests.support.mount import require_fuse

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0, reason="optional: all the other mounts of this run are without root"
)


def as_nobody(*command):
    return subprocess.run(
        command, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", timeout=60
    ).returncode


def users_may_mount():
    require_fuse()
    setuid = os.stat(shutil.which("fusermount3")).st_mode & stat.S_ISUID
    return setuid and as_nobody("test", "-r", "/dev/fuse", "-a", "-w", "/dev/fuse") == 0


@pytest.fixture
def mounting(cluster, mount_parent, pytestconfig):
    path = Path(tempfile.mkdtemp(dir=mount_parent))
    os.chown(path, NOBODY, NOBODY)
    command = [sys.executable, "-m", "benchmarks.nobody", "mount", path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=cluster.env, cwd=pytestconfig.rootpath, **pipes) as process:
        yield path, process
        process.terminate()


@pytest.mark.skipif("not users_may_mount()", reason="optional: only root may mount here")
def test_an_ordinary_user_mounts_writes_and_unmounts(a, mounting):
    path, process = mounting
    a.chmod(0o777)
    assert "fusermount3 -u" in process.stdout.readline()
    assert as_nobody("sh", "-c", 'echo mine > "$0"', path / a.name / "file") == 0
    assert as_nobody("fusermount3", "-u", path) == 0
    assert process.wait(60) == 0
    assert ((a / "file").read_text(), (a / "file").stat().st_uid) == ("mine\n", NOBODY)


@pytest.mark.skipif("users_may_mount()", reason="optional: every user may mount here")
def test_a_machine_that_lets_only_root_mount_says_so_in_one_line(mounting):
    _, process = mounting
    [line] = process.stdout.readlines()
    assert process.wait(60) == 1
    assert "mount as root" in line or "only root may mount" in line
