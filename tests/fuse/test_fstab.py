"""Mounting through mount(8), from an fstab of the test's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from emberfs.cli.fstab import parse_options
from emberfs.errors import SetupError
from tests.support.mount import require_fuse

URL = "ember://127.0.0.1:1"

# In a mount namespace of its own, so the host's /sbin stays as it is and no mount outlives it.
SCRIPT = """
set -e
cp -L /sbin/mount.fuse sbin/
mount --bind sbin /sbin
trap 'umount -lq "mount point" || true' EXIT
mount -T fstab "$PWD/mount point"
mount -T fstab -a
findmnt -rn -o SOURCE,FSTYPE,OPTIONS --mountpoint "$PWD/mount point"
cat "mount point/$0/file"
umount "mount point"
"""


@pytest.fixture
def run_mount(cluster, a, tmp_path):
    require_fuse()
    if os.geteuid():
        pytest.skip("only root mounts from fstab")
    (a / "file").write_text("through fstab")
    (tmp_path / "mount point").mkdir()
    (tmp_path / "sbin").mkdir()
    for link in (tmp_path / "sbin/emberfs", tmp_path / "sbin/mount.emberfs"):
        link.symlink_to(Path(sys.executable).with_name("emberfs"))

    def run(source, kind, options, token):
        (tmp_path / "token").write_text(f"{token}\n")
        line = rf"{source} {tmp_path}/mount\040point {kind} token_file={tmp_path}/token,{options}"
        (tmp_path / "fstab").write_text(f"{line} 0 0\n")
        return subprocess.run(
            ["unshare", "--mount", "sh", "-c", SCRIPT, a.name],
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.mark.parametrize("kind", ["emberfs", "fuse.emberfs"])
def test_an_fstab_line_mounts_once_with_its_options(cluster, run_mount, kind):
    source = f"{cluster.url},{cluster.url.removeprefix('ember://')}"
    options = "defaults,_netdev,nofail,x-systemd.after=a,relatime,ro,noexec,allow_other"
    done = run_mount(source, kind, f"{options},cache_seconds=5", cluster.token)
    assert (done.returncode, done.stderr) == (0, "")
    listed, content = done.stdout.splitlines()
    assert listed.split()[:2] == [source, "fuse.emberfs"]
    assert {"ro", "noexec", "nosuid", "nodev", "allow_other"} <= set(listed.split()[2].split(","))
    assert content == "through fstab"


def test_a_wrong_token_fails_the_mount_in_one_line(cluster, run_mount):
    done = run_mount(cluster.url, "emberfs", "defaults", "wrong")
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    assert "token_file=" in line


def test_the_later_of_two_contradicting_options_counts():
    options, _ = parse_options(URL, "ro,exec,sync,rw,noexec,async", sloppy=False)
    assert (options.read_only, options.kernel_flags) == (False, ("noexec",))


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("alow_other", "allow_other"),
        ("token=secret", "token_file=PATH"),
        ("token_file=relative", "begin it with /"),
        ("cache_seconds=soon", "cache_seconds=30"),
        ("cache_seconds=nan", "from 0 to"),
        ("remount", "mount it again"),
    ],
)
def test_a_bad_option_is_refused_with_a_remedy(option, remedy):
    with pytest.raises(SetupError, match=remedy) as caught:
        parse_options(URL, option, sloppy=False)
    assert "secret" not in str(caught.value)
