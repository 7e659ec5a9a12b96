import json
import os
import pty
import signal
import stat
import subprocess
from contextlib import suppress
from random import Random

import pytest

import emberfs
from emberfs import aio
from emberfs.cli.files.cluster_side import ClusterSide
from tests.cli.shell import SMALL, one_line, until

HOSTILE = os.fsdecode(b"\x1b]0;x\x07[red]\n\xff")


@pytest.fixture
def fs(cluster, shell):
    shell.env |= {"EMBERFS_CLUSTER": cluster.url, "EMBERFS_TOKEN": cluster.token}
    with emberfs.connect(cluster.url, token=cluster.token) as fs:
        yield fs


@pytest.fixture
def there(fs, tmp_path):
    path = f"/cli-{tmp_path.name}"
    fs.mkdir(path)
    yield path
    fs.rmtree(path)


def snapshot(root):
    found = {}
    for path in (root, *root.rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path.relative_to(root)] = (status.st_mode, status.st_mtime_ns, hash(content))
    return found


def make_tree(root):
    random = Random(1)
    (root / "deep/er/empty").mkdir(parents=True)
    for number in range(300):
        (root / f"deep/{number}").write_bytes(random.randbytes(number * 7))
    (root / HOSTILE).write_bytes(b"hostile")
    (root / ("n" * 255)).write_bytes(random.randbytes((9 << 20) + 1))
    with (root / "sparse").open("wb") as file:
        file.seek(9 << 20)
        file.write(b"island")
        file.truncate(20 << 20)
    (root / "link").symlink_to("deep")
    (root / "dangling").symlink_to("nowhere")
    (root / "deep/1").chmod(0o400)
    (root / "deep/2").chmod(0o755)
    (root / "deep/er").chmod(0o555)
    os.utime(root / "deep/3", ns=(0, 123_456_789))


def test_a_tree_survives_a_copy_in_within_and_out(shell, there, tmp_path):
    make_tree(tmp_path / "tree")
    shell.ok("cp", "-r", "tree/", f"ember://{there}")
    shell.ok("cp", "-r", f"ember://{there}/tree", f"ember://{there}/twin")
    shell.ok("cp", "-r", f"ember://{there}/twin", "back")
    assert snapshot(tmp_path / "back") == snapshot(tmp_path / "tree")
    assert (tmp_path / "back/sparse").stat().st_blocks * 512 < 8 << 20

    (tmp_path / "tree/deep/5").write_text("changed")
    shell.ok("cp", "-r", "tree/.", f"ember://{there}/twin")
    shell.ok("cp", "-r", f"ember://{there}/twin/.", "back")
    for root in ("back", "tree"):
        os.utime(tmp_path / root, ns=(0, 0))
    assert snapshot(tmp_path / "back") == snapshot(tmp_path / "tree")


def test_cp_leaves_a_named_directory_or_link_as_it_is(shell, fs, there, tmp_path):
    fs.write_files({f"{there}/file": b"data"})
    fs.chmod(there, 0o1777)
    (tmp_path / "private").mkdir(0o700)
    shell.ok("cp", "-r", f"ember://{there}/.", "private")
    assert (tmp_path / "private/file").read_bytes() == b"data"
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o700
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "stdout").symlink_to("pipe")
    assert "symbolic link" in shell.refuses("cp", f"ember://{there}/file", "stdout")
    assert (tmp_path / "stdout").is_symlink()


async def test_a_copy_is_private_until_it_gets_its_sources_mode(cluster, there):
    async with await aio.connect(cluster.url, token=cluster.token) as client:
        side = ClusterSide(client)
        await side.write_files({f"{there}/small": b"secret"})
        async with side.writing(f"{there}/large"):
            assert [found.st_mode & 0o777 for _, found in await side.entries(there)] == [0o600] * 2


def test_cp_never_harms_its_source(shell, fs, there):
    fs.makedirs(f"{there}/a/b/b")
    files = {f"{there}/a/b/f": b"outer", f"{there}/a/b/b/f": b"inner"}
    fs.write_files(files)
    fs.symlink("a/b", f"{there}/alias")
    fs.symlink("a/b/f", f"{there}/pointer")
    url = f"ember://{there}"
    assert "is the source" in shell.refuses("cp", f"{url}/a/b/f", f"{url}/alias")
    assert "is the source" in shell.refuses("cp", "-r", f"{url}/pointer", f"{url}/a/b/f")
    assert "into itself" in shell.refuses("cp", "-r", f"{url}/a", f"{url}/alias/b")
    assert "is the source" in shell.refuses("cp", "-r", f"{url}/a/b/.", f"{url}/a")
    assert "two sources" in shell.refuses("cp", f"{url}/a/b/b/f", f"{url}/a/b/f", f"{url}/a/b")
    assert "would replace" in shell.refuses("mv", f"{there}/pointer", f"{there}/a/b/f")
    assert list(map(bytes, fs.read_files(list(files)))) == list(files.values())
    assert fs.listdir(f"{there}/a/b/b") == ["f"]


def test_cp_goes_on_past_what_it_cannot_copy(shell, fs, there, tmp_path):
    (tmp_path / "tree").mkdir()
    os.mkfifo(tmp_path / "tree/pipe")
    (tmp_path / "tree/tool").write_text("#!")
    (tmp_path / "tree/tool").chmod(0o4755)
    assert "pass -r" in shell.refuses("cp", "tree", f"ember://{there}")
    assert "tree/pipe" in shell.refuses("cp", "-r", "tree", f"ember://{there}")
    assert fs.listdir(f"{there}/tree") == ["tool"]
    assert stat.S_IMODE(fs.stat(f"{there}/tree/tool").st_mode) == 0o755
    assert "emberfs cat" in shell.refuses("cp", f"ember://{there}/tree/tool", "tree/pipe")
    assert "no such directory" in shell.refuses("cp", "tree/tool", f"ember://{there}/absent/")
    assert "both sides are local" in shell.refuses("cp", "tree/tool", there)
    assert "three slashes" in shell.refuses("cp", "tree/tool", "ember://data")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_copy_leaves_the_old_file(shell, fs, there, tmp_path, number):
    fs.write_files({f"{there}/model": b"old"})
    with (tmp_path / "model").open("wb") as endless:
        endless.truncate(1 << 40)
    copying = shell.start("cp", "model", f"ember://{there}")
    until(lambda: len(fs.listdir(there)) == 2)
    copying.send_signal(number)
    assert "interrupted" in one_line(copying.communicate()[1].decode())
    assert fs.listdir(there) == ["model"]
    assert bytes(fs.read_files([f"{there}/model"])[0]) == b"old"


def test_a_copy_that_does_not_fit_says_so_and_leaves_the_old_file(shell, tmp_path):
    shell.ok("up", "c", *SMALL, "--capacity", "128MiB", "--detach")
    (tmp_path / "model").write_text("old")
    shell.ok("cp", "model", "ember:///")
    (tmp_path / "model").write_bytes(b"x" * (140 << 20))
    assert shell.refuses("cp", "model", "ember:///").startswith("error: /model: ")
    (tmp_path / "model").unlink()
    assert shell.ok("ls", "-a") == "model\n"
    assert shell.ok("cat", "/model") == "old"


def test_cp_shows_progress_on_a_terminal(shell, there, tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 5000)
    screen, terminal = pty.openpty()
    shell.env["TERM"] = "xterm"
    copying = shell.start("cp", "file", f"ember://{there}", stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):
        while piece := reader.read(4096):
            shown += piece
    assert copying.wait() == 0
    assert b"1/1 files" in shown


def test_listings_show_hostile_names_as_text(shell, fs, there):
    fs.write_files({f"{there}/{HOSTILE}": b"12345", f"{there}/.hidden": b"67"})
    fs.link(f"{there}/{HOSTILE}", f"{there}/twin")
    fs.symlink(HOSTILE, f"{there}/link")
    escaped = r"\x1b]0;x\x07[red]\n\xff"
    assert shell.ok("ls", there).splitlines() == [escaped, "link", "twin"]
    rows = shell.ok("ls", "-la", f"ember://{there}").splitlines()
    assert len(rows) == 4 and all(row.isprintable() for row in rows)
    assert rows[2].startswith("l") and rows[2].endswith(f"link -> {escaped}")
    assert escaped in shell.ok("stat", f"{there}/link")
    found = json.loads(shell.ok("stat", "-L", "--json", f"{there}/link"))
    assert (found["type"], found["size"], found["links"]) == ("file", 5, 2)
    assert shell.ok("du", "-b", there) == f"7\t2\t{there}\n"

    done = shell.run("cat", f"{there}/twin", f"{there}/no{HOSTILE}", f"{there}/.hidden")
    assert (done.returncode, done.stdout) == (1, b"1234567")
    assert escaped in one_line(done.stderr)


def test_cat_stops_when_its_reader_does(shell, fs, there):
    fs.write_files({f"{there}/big": bytes(1 << 20)})
    process = shell.start("cat", f"{there}/big")
    process.stdout.read(1)
    process.stdout.close()
    assert "closed the pipe" in one_line(process.stderr.read().decode())
    assert process.wait() == 141


def test_a_closed_standard_stream_does_not_become_another_file(shell, fs, there):
    fs.write_files({f"{there}/file": b"data"})

    def close(*numbers):
        return lambda: [os.close(number) for number in numbers]

    done = shell.run("cat", f"{there}/file", preexec_fn=close(0, 2))
    assert (done.returncode, done.stdout) == (0, b"data")
    assert "Bad file descriptor" in shell.refuses("cat", f"{there}/file", preexec_fn=close(1))


def test_names_are_made_moved_and_removed(shell, fs, there):
    shell.ok("mkdir", "-p", f"{there}/a/b", f"{there}/c", there)
    assert "255 bytes" in shell.refuses("mkdir", f"{there}/{'n' * 256}")
    fs.symlink("c", f"{there}/link")
    shell.ok("mv", f"{there}/a", f"{there}/c")
    assert shell.ok("ls", f"{there}/link") == "a\n"
    assert "pass -r" in shell.refuses("rm", f"{there}/c")
    assert "never removed" in shell.refuses("rm", "-r", f"{there}/c/.")
    assert "not a path" in shell.refuses("rm", "-r", f"{there}/c", "")
    shell.refuses("rm", "-r", f"{there}/link/")
    assert fs.listdir(f"{there}/c/a") == ["b"]
    shell.ok("rm", "-rf", f"{there}/c", f"{there}/absent", f"{there}/link")
    assert fs.listdir(there) == []


def test_new_files_get_their_directorys_layout(shell, fs, there):
    shell.ok("layout", there, "--chunk-size", "64KiB", "--stripe", 2)
    fs.write_files({f"{there}/file": b""})
    shown = json.loads(shell.ok("layout", "--json", f"{there}/file"))
    assert shown == {"chunk_bytes": 65536, "stripe": 2, "replicas": 3}
    assert "9" in shell.refuses("layout", there, "--replicas", 9)


@pytest.mark.skipif(not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="FUSE is not available")
def test_a_detached_mount_is_ready_and_cp_sees_through_it(shell, cluster, fs, there, tmp_path):
    assert "does not exist" in shell.refuses("mount", "home/mnt", "--detach")
    mountpoint = tmp_path / "home/mnt"
    mountpoint.mkdir(parents=True)
    fs.write_files({f"{there}/file": b"data"})
    shell.ok("mount", mountpoint, "--detach", "--token", cluster.token)
    try:
        mounted = mountpoint / there[1:]
        assert (mounted / "file").read_bytes() == b"data"
        commands = subprocess.check_output("cat /proc/[0-9]*/cmdline || true", shell=True)
        assert bytes(mountpoint) in commands and cluster.token.encode() not in commands
        assert "is the source" in shell.refuses("cp", mounted / "file", f"ember://{there}")
        assert "into itself" in shell.refuses("cp", "-r", mounted, f"ember://{there}/copy")
        assert "into itself" in shell.refuses("cp", "-r", f"ember://{there}", mounted / "copy")
        assert fs.listdir(there) == ["file"]
    finally:
        subprocess.run(["fusermount3", "-uz", mountpoint], check=True)
