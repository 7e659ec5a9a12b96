"""The POSIX test suite of FreeBSD's origin, whole. It takes minutes, and is not shipped here."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

SUITE = os.environ.get("EMBERFS_PJDFSTEST")
SECONDS = 3600


@pytest.mark.skipif(not SUITE, reason="optional: set EMBERFS_PJDFSTEST to a built pjdfstest")
@pytest.mark.timeout(SECONDS)
def test_pjdfstest_passes_with_nothing_excluded(mount_with):
    assert os.geteuid() == 0, "pjdfstest acts as other users, which only root can"
    assert Path(SUITE, "pjdfstest").is_file(), f"{SUITE} holds no built pjdfstest"
    with mount_with("--allow-other") as mount, mount.deadline(SECONDS):
        directory = Path(tempfile.mkdtemp(dir=mount.path))
        directory.chmod(0o755)
        command = ["prove", "--recurse", Path(SUITE, "tests").resolve()]
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout.splitlines()[-2])
