import multiprocessing
import os
import pickle
import signal
import time
import zlib

import pytest

import emberfs
from emberfs.workloads.data import DatasetError, JsonLinesDataset

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def scans(monkeypatch):
    """Counts the scans of this process and its children, and makes them long enough to overlap."""
    count, real = FORK.Value("i"), JsonLinesDataset._scan

    def scan(*arguments):
        with count.get_lock():
            count.value += 1
        time.sleep(0.05)
        return real(*arguments)

    monkeypatch.setattr(JsonLinesDataset, "_scan", scan)
    return count


@pytest.fixture(scope="module")
def token(cluster):
    return cluster.run("token", "create", "index-user", "--uid", 1502).stdout.strip()


@pytest.fixture
def user(cluster, fs, home, token):
    """May read `home`, but not write to it."""
    umask = os.umask(0o022)
    fs.chmod(home, 0o755)
    with emberfs.connect(cluster.url, token=token) as client:
        yield client
    os.umask(umask)


def only_index(fs, home):
    (entry,) = fs.scandir(f"{home}/.emberfs-index")
    return entry.path


@pytest.mark.parametrize("writable", [True, False])
def test_ranks_that_start_together_build_each_index_once(fs, user, home, put, scans, writable):
    for number in range(3):
        put(f"{number}.jsonl", b"%d\n" % number)
    fs.chmod(home, 0o777 if writable else 0o755)
    together = FORK.Barrier(4)

    def rank():
        user.stat(home)
        together.wait()
        assert list(JsonLinesDataset(user, home)) == [0, 1, 2]

    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0
    assert list(pickle.loads(pickle.dumps(JsonLinesDataset(user, home)))) == [0, 1, 2]
    assert scans.value == 3
    assert fs.exists(f"{home}/.emberfs-index") == writable


def test_a_killed_builder_leaves_nothing_in_the_way(fs, home, put):
    put("a.jsonl", b"1\n")

    def build():
        # Without its lock, which would take a whole lease to pass on.
        emberfs.File.flock = lambda *_: None
        emberfs.Client.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        JsonLinesDataset(fs, home)

    (builder := FORK.Process(target=build)).start()
    builder.join()
    assert builder.exitcode == -signal.SIGKILL
    assert not any(name.endswith("-index") for name in fs.listdir(f"{home}/.emberfs-index"))
    assert list(JsonLinesDataset(fs, home)) == [1]


def test_an_index_is_stale_even_if_size_and_mtime_are_the_same(fs, home, put, scans):
    path, _ = put("a.jsonl", b"1\n234\n"), put("b.jsonl", b"5\n")
    dataset = JsonLinesDataset(fs, home)
    assert list(dataset) == [1, 234, 5]
    before = fs.stat(path)
    put("a.jsonl", b"123\n4\n")
    with pytest.raises(DatasetError, match="has changed"):
        dataset[1]
    fs.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(JsonLinesDataset(fs, home)) == [123, 4, 5]
    assert scans.value == 3


def test_a_file_that_grows_while_it_is_indexed_is_refused(fs, put, monkeypatch):
    real = JsonLinesDataset._scan

    def scan(*arguments):
        spans = real(*arguments)
        put("a.jsonl", b"1\n2\n")
        return spans

    monkeypatch.setattr(JsonLinesDataset, "_scan", scan)
    with pytest.raises(DatasetError, match="has changed"):
        JsonLinesDataset(fs, put("a.jsonl", b"1\n"))


def test_a_damaged_index_is_built_again(fs, home, put):
    JsonLinesDataset(fs, put("a.jsonl", b"1\n22\n"))
    (sound,) = fs.read_files([path := only_index(fs, home)])
    flipped = [sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :] for at in (0, 8, 12, 20, 52)]
    for damaged in (b"", sound[:10], sound[:-1], *flipped):
        fs.write_files({path: damaged})
        assert list(JsonLinesDataset(fs, home)) == [1, 22]
        assert fs.read_files([only_index(fs, home)]) == [sound]


def test_an_index_of_a_later_version_is_refused(fs, home, put):
    JsonLinesDataset(fs, put("a.jsonl", b"1\n"))
    body = b"\2\0\0\0 unknown"
    later = b"EMBERIDX" + zlib.crc32(body).to_bytes(4, "little") + body
    fs.write_files({only_index(fs, home): later})
    with pytest.raises(DatasetError, match=r"version 2.*upgrade"):
        JsonLinesDataset(fs, home)


def test_the_index_is_compact_and_stays_out_of_the_pickle(fs, home, put):
    lines = [b'"%s"\n' % (b"x" * (number * number % 251)) for number in range(20_000)]
    dataset = JsonLinesDataset(fs, put("n" * 249 + ".jsonl", b"".join(lines)))
    assert fs.getsize(only_index(fs, home)) < 2 * len(lines)
    assert len(pickle.dumps(dataset)) < 2000


def test_indexes_go_to_the_chosen_directory_or_nowhere(
    fs, user, home, put, scans, tmp_path, monkeypatch
):
    paths = [put("a/x.jsonl", b"1\n"), put("b/x.jsonl", b"22\n")]
    with pytest.raises(PermissionError, match="indexes"):
        JsonLinesDataset(user, paths, index_dir=f"{home}/indexes")
    for client in (fs, user):
        assert list(JsonLinesDataset(client, paths, index_dir=f"{home}/indexes")) == [1, 22]
    assert scans.value == 2

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="index_dir"):
        assert list(JsonLinesDataset(user, paths)) == [1, 22]
