import os
import stat
import subprocess
import tempfile

import pytest

from tests.support.mount import Mount

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

USER, GROUP, EXTRA_GROUP = 4001, 4002, 4003


@pytest.fixture(scope="module")
def open_mount(cluster, mount_parent):
    with Mount(cluster, tempfile.mkdtemp(dir=mount_parent), "--allow-other") as mount:
        yield mount


@pytest.fixture
def shared(a, open_mount):
    a.chmod(0o777)
    with open_mount.deadline():
        yield open_mount.path / a.name


def as_user(script, path):
    """Whether the script succeeds, with the path as $0."""
    done = subprocess.run(
        ["sh", "-c", script, path],
        user=USER,
        group=GROUP,
        extra_groups=[EXTRA_GROUP],
        cwd="/",
        timeout=60,
    )
    return done.returncode == 0


def test_other_users_get_in_only_with_allow_other(a, shared):
    assert as_user('ls "$0"', shared)
    assert not as_user('ls "$0"', a)


def test_new_files_belong_to_their_maker_under_the_umask(shared):
    assert as_user('umask 027; : > "$0/file"; mkdir "$0/directory"', shared)
    for name, mode in (("file", 0o640), ("directory", 0o750)):
        found = (shared / name).stat()
        assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (USER, GROUP, mode)


def test_a_file_created_read_only_can_be_written_by_its_creator(shared):
    assert as_user('umask 222; echo once > "$0"', shared / "file")
    assert not as_user('echo twice > "$0"', shared / "file")
    assert (shared / "file").read_text() == "once\n"


def test_a_change_of_mode_or_group_elsewhere_counts_at_once(a, shared):
    (a / "file").touch(0o640)
    assert not as_user('cat "$0"', shared / "file")
    os.chown(a / "file", -1, EXTRA_GROUP)
    assert as_user('cat "$0"', shared / "file")
    (a / "file").chmod(0o600)
    assert not as_user('cat "$0"', shared / "file")


@pytest.mark.parametrize(
    "script", ['echo 1<> "$0"', 'echo >> "$0"', ': > "$0"', 'truncate -s 1 "$0"']
)
def test_another_users_change_of_the_data_clears_setuid_and_setgid(shared, script):
    (shared / "tool").write_bytes(b"program")
    (shared / "tool").chmod(0o6777)
    assert as_user(script, shared / "tool")
    assert stat.S_IMODE((shared / "tool").stat().st_mode) == 0o777


def test_a_change_of_owner_clears_setuid(shared):
    (shared / "tool").touch()
    (shared / "tool").chmod(0o4755)
    os.chown(shared / "tool", USER, GROUP)
    assert stat.S_IMODE((shared / "tool").stat().st_mode) == 0o755


def test_creating_a_name_that_appeared_elsewhere_checks_that_files_permissions(a, mount_with):
    a.chmod(0o777)
    with mount_with("--allow-other", "--cache-seconds", "600") as mount, mount.deadline():
        behind = mount.path / a.name
        for name, mode in (("private", 0o600), ("group", 0o660)):
            assert not (behind / name).exists()
            (a / name).write_bytes(b"precious")
            (a / name).chmod(mode)
            os.chown(a / name, 0, EXTRA_GROUP)
        assert not as_user('echo new > "$0"', behind / "private")
        assert as_user('echo new > "$0"', behind / "group")
    assert (a / "private").read_bytes() == b"precious"
    assert (a / "group").read_bytes() == b"new\n"
