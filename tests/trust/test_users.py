"""Users' tokens, as people use them: from the command line, in Python and on a mount."""

import copy
import json
import multiprocessing
import os
import pickle
import pwd
import stat
import subprocess

import pytest

import emberfs
from emberfs.client import grants
from emberfs.client.api import path_reads
from emberfs.net.tokens import identify
from tests.support.cluster import LocalCluster, wait_until
from tests.support.mount import Mount


def as_user(cluster, token):
    view = copy.copy(cluster)
    view.token, view.env = token, cluster.env | {"EMBERFS_TOKEN": token}
    return view


def test_a_token_acts_as_its_user_whoever_runs_the_client(cluster, tokens, home):
    data = os.urandom(5 << 20)
    with cluster.connect() as root:
        root.write_files({f"{home}/team": b"shared"})
        root.chown(f"{home}/team", 0, 3000)
        root.chmod(f"{home}/team", 0o640)
    with as_user(cluster, tokens.alice).connect() as fs:
        fs.write_files({f"{home}/large": data[::-1], f"{home}/small": b"earlier"})
    with as_user(cluster, tokens.alice).connect() as fs:
        fs.write_files({f"{home}/large": data, f"{home}/small": b"small"})
        assert fs.read_files([f"{home}/{n}" for n in ("large", "small", "team")]) == [
            data,
            b"small",
            b"shared",
        ]
        made = fs.stat(f"{home}/large")
        assert (made.st_uid, made.st_gid) == (1001, 1001)
        with pytest.raises(PermissionError):
            fs.chown(f"{home}/large", 0, 0)
    with as_user(cluster, tokens.bob).connect() as fs:
        assert sorted(entry.name for entry in fs.scandir(home)) == ["large", "small", "team"]
        with pytest.raises(PermissionError):
            fs.read_files([f"{home}/team"])
        with pytest.raises(PermissionError):
            fs.remove(f"{home}/small")


def test_open_files_keep_their_grants_however_many_others_pass(cluster, tokens, home, monkeypatch):
    monkeypatch.setattr(grants, "MAX_REMEMBERED", 8)
    monkeypatch.setattr(path_reads, "MAX_GLIMPSED_GRANTS", 4)
    monkeypatch.setattr(path_reads, "GROUP_FILES", 2)
    names = [f"{home}/{number}" for number in range(40)]
    with cluster.connect() as root:
        root.write_files({name: name.encode() for name in names})
    with as_user(cluster, tokens.bob).connect() as fs, fs.open(names[0], "rb") as first:
        assert fs.read_ranges(names, [0] * 40, [1] * 40) == [b"/"] * 40
        for name in names[1:] * 2:
            assert fs.read_files([name]) == [name.encode()]
        assert first.read() == names[0].encode()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_reads_a_file_that_was_unlinked_while_open(cluster, tokens, home, method):
    with as_user(cluster, tokens.alice).connect() as fs:
        fs.write_files({f"{home}/f": b"still here"})
        with fs.open(f"{home}/f", "rb") as file:
            assert pickle.loads(pickle.dumps(file)).read() == b"still here"
            fs.remove(f"{home}/f")
            fs.write_files({f"{home}/f": b"another"})
            check = ("assert file.pread(99, 0) == b'still here'", {"file": file})
            child = multiprocessing.get_context(method).Process(target=exec, args=check)
            child.start()
            child.join()
    assert child.exitcode == 0


def test_a_mount_with_a_users_token_has_only_that_users_rights(cluster, tokens, home, tmp_path):
    with cluster.connect() as root:
        root.write_files({f"{home}/secret": b"root's", f"{home}/tool": b"#!"})
        root.chmod(f"{home}/secret", 0o600)
        root.chmod(f"{home}/tool", 0o4777)
    with Mount(as_user(cluster, tokens.bob), tmp_path / "mnt") as mount, mount.deadline():
        there = mount.path / home[1:]
        with pytest.raises(PermissionError):
            (there / "secret").read_bytes()
        script = """
            mkdir -p a/b && cd a/b && head -c 3000000 /dev/urandom >f && cp f g && cmp f g &&
            ln f h && mv g .. && truncate -s 10 h && echo more >>h && ln -s h l && cat l >copy &&
            chmod 400 copy && touch copy && flock copy true && fallocate -p -l 4096 ../g &&
            cp --sparse=always ../g s && cmp ../g s && ls -lR .. && cd ../.. && rm -rf a
        """
        subprocess.run(["sh", "-c", script], cwd=there, check=True, capture_output=True)
        with os.fdopen(os.open(there / "kept", os.O_RDWR | os.O_CREAT, 0), "w+b", 0) as file:
            assert os.fstat(file.fileno()).st_uid == 1002
            (there / "kept").unlink()
            file.write(b"abc")
            file.truncate(2)
            os.fsync(file.fileno())
            assert os.pread(file.fileno(), 9, 0) == b"ab"
        # As a kernel does for a writer who is not root.
        (there / "tool").chmod(0o777)
        assert stat.S_IMODE((there / "tool").stat().st_mode) == 0o777
        with pytest.raises(PermissionError):
            (there / "tool").chmod(0o4777)


def test_tokens_outlast_a_restart_and_so_does_revoking_them(tmp_path):
    def listed():
        return json.loads(cluster.run("token", "list", "--json").stdout)

    me = pwd.getpwuid(os.getuid())
    with LocalCluster(tmp_path / "c", "--storage", 1, "--replicas", 1) as cluster:
        brief = cluster.run("token", "create", "brief", "--uid", 5, "--expires", "1s").stdout
        kept, gone = (cluster.run("token", "create", me.pw_name).stdout for _ in range(2))
        wait_until(lambda: len(listed()) == 2, "the brief token has expired")
        assert [(each["uid"], each["gid"]) for each in listed()] == [(me.pw_uid, me.pw_gid)] * 2
        with emberfs.connect(cluster.url, token=gone) as fs:
            fs.listdir("/")
            cluster.run("token", "revoke", f"{_id_of(cluster, gone):016X}")
            with pytest.raises(PermissionError, match="revoked"):
                fs.listdir("/")
        cluster.down()
        cluster.up()
        assert as_user(cluster, kept).run("ls", "/").stdout == ""
        for token in gone, brief:
            done = as_user(cluster, token).run("ls", "/", check=False)
            assert done.returncode
            assert "expired or was revoked" in done.stderr
        stored = b"".join(p.read_bytes() for p in (tmp_path / "c").rglob("*") if _is_small(p))
        assert me.pw_name.encode() in stored
        assert kept.strip().rpartition(".")[2].encode() not in stored


def _id_of(cluster, token):
    return identify(cluster.token, token.strip()).identity.token


def _is_small(path):
    return path.is_file() and path.stat().st_size < 256 << 20


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["create", "no such user"], "--uid"),
        (["create", "x", "--uid", "1", "--groups", "staff"], "write numbers"),
        (["create", "x", "--uid", "1", "--expires", "soon"], "12h"),
        (["create", "x\x1b[2J", "--uid", "1"], "printable"),
        (["create", "x", "--uid", "1", "--groups", ",".join(map(str, range(300)))], "at most 256"),
        (["revoke", "nobody's"], "token list"),
    ],
)
def test_bad_input_gets_one_line_with_a_remedy(cluster, arguments, remedy):
    done = cluster.run("token", *arguments, check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert remedy in line
    assert line.isprintable()


def test_the_most_groups_still_fit_a_token(cluster):
    groups = ",".join(str(4_000_000_000 + number) for number in range(256))
    token = cluster.run("token", "create", "x", "--uid", 4_200_000_000, "--groups", groups).stdout
    as_user(cluster, token.strip()).run("stat", "/")


def test_a_user_can_neither_administer_nor_serve(cluster, tokens, tmp_path):
    bob = as_user(cluster, tokens.bob)
    for command in (
        ["token", "create", "root", "--uid", 0],
        ["fsck"],
        ["serve", "storage", "--data-dir", tmp_path / "disk"],
    ):
        done = bob.run(*command, check=False)
        assert done.returncode
        assert "the cluster's own" in done.stderr, command
