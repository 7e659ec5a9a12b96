"""What is particular to LMDB: other processes, the map, and the disk."""

import asyncio
import os
import subprocess
import sys
import textwrap
from contextlib import closing, contextmanager

import lmdb
import pytest

from emberfs.errors import RpcError, SetupError
from emberfs.kv import embedded
from emberfs.kv.embedded import EmbeddedStore
from emberfs.kv.interface import decode_counter
from emberfs.proto.common_pb2 import Code

SMALL_MAP_BYTES = 1 << 16

CHILD = """
import asyncio, pathlib, sys, time
from emberfs.kv.embedded import EmbeddedStore
from emberfs.kv.interface import decode_counter, encode_counter
async def main():
    store = EmbeddedStore(pathlib.Path(sys.argv[1]), map_bytes=1 << 16)
{}
asyncio.run(main())
"""


@contextmanager
def child(directory, source):
    program = CHILD.format(textwrap.indent(textwrap.dedent(source), "    "))
    command = [sys.executable, "-c", program, directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
async def store(tmp_path):
    store = EmbeddedStore(tmp_path, map_bytes=SMALL_MAP_BYTES)
    yield store
    await store.close()


async def put(store, key, value=b"", **options):
    async def body(kv):
        kv.set(key, value)

    await store.transact(body, **options)


async def get(store, key):
    return await store.transact(lambda kv: kv.get(key))


@pytest.fixture
def engine_url():
    return "embedded"


def commits(store):
    return store._environment.info()["last_txnid"]


async def test_processes_that_share_a_growing_store_lose_no_update(store, tmp_path):
    source = """
        async def increment(kv):
            value = decode_counter(await kv.get(b"n")) + 1
            kv.set(b"n", encode_counter(value))
            kv.set(b"pad%d" % value, bytes(20_000))
        for _ in range(60):
            await store.transact(increment, timeout_seconds=60)
    """
    with child(tmp_path, source) as a, child(tmp_path, source) as b, child(tmp_path, source) as c:
        assert [a.wait(), b.wait(), c.wait()] == [0, 0, 0]
    assert decode_counter(await get(store, b"n")) == 180


async def test_a_snapshot_that_the_growing_map_ends_is_taken_again(store):
    await put(store, b"a", b"1")
    runs = 0

    async def body(kv):
        nonlocal runs
        runs += 1
        if runs < 3:
            for n in range(5**runs):
                await put(store, b"big%d" % n, bytes(100_000))
        return await (kv.range(b"a", b"b") if runs > 1 else kv.get(b"a"))

    assert await store.transact(body) == [(b"a", b"1")]
    assert runs == 3


async def test_concurrent_transactions_share_a_commit_and_reads_take_none(store):
    before = commits(store)
    await asyncio.gather(*(put(store, b"%d" % n) for n in range(100)))
    assert await get(store, b"99") == b""
    assert commits(store) == before + 1


async def test_a_killed_readers_snapshot_does_not_make_the_file_grow(store, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_READER_CHECK_SECONDS", 0)
    await put(store, b"a")
    with child(tmp_path, "held = store.begin(1); print(flush=True); time.sleep(200)") as reader:
        reader.stdout.readline()
    for n in range(100):
        await put(store, b"a", bytes([n]) * 100_000)
    assert (tmp_path / "data.mdb").stat().st_size < 6_000_000


async def test_a_stuck_writer_stops_only_writes_and_only_while_it_lives(store, tmp_path):
    await put(store, b"a", b"1")
    source = "lock = store._environment.begin(write=True); print(flush=True); time.sleep(200)"
    with child(tmp_path, source) as writer:
        writer.stdout.readline()
        with pytest.raises(RpcError, match="no answer") as caught:
            await put(store, b"b", timeout_seconds=0.2)
        assert caught.value.code == Code.UNAVAILABLE
        assert await get(store, b"a") == b"1"
    await put(store, b"a", b"2")
    assert await get(store, b"a") == b"2"


async def test_what_was_acknowledged_survives_a_kill(store, tmp_path):
    source = """
        async def increment(kv):
            kv.add(b"n", 1)
        while True:
            await store.transact(increment)
            print(flush=True)
    """
    with child(tmp_path, source) as writer:
        for _ in range(50):
            writer.stdout.readline()
        writer.kill()
        acknowledged = 50 + len(writer.stdout.readlines())
    assert decode_counter(await get(store, b"n")) - acknowledged in (0, 1)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "emberfs-test", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk_is_named_and_writes_recover(small_disk):
    (small_disk / "other").write_bytes(bytes(1_000_000))
    store = EmbeddedStore(small_disk / "kv")
    with pytest.raises(RpcError, match="is full; free space") as caught:
        for n in range(60):
            await put(store, b"%d" % n, b"x" * 100_000)
    assert caught.value.code == Code.NO_SPACE
    assert await get(store, b"0") == b"x" * 100_000
    (small_disk / "other").unlink()
    await put(store, b"later", b"y" * 100_000)
    assert await get(store, b"later") == b"y" * 100_000
    await store.close()


async def test_small_commits_go_on_when_something_else_has_filled_the_disk(small_disk):
    store = EmbeddedStore(small_disk / "kv")
    await put(store, b"first")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "other").write_bytes(bytes(6 << 20))
    for n in range(5):
        await put(store, b"%d" % n, bytes(5000))
    await store.close()


def test_every_directory_that_a_store_makes_is_synced_into_its_parent(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    asyncio.run(EmbeddedStore(tmp_path / "a/b/c").close())
    assert {(tmp_path / name).stat().st_ino for name in ("", "a", "a/b", "a/b/c")} <= set(synced)


def test_a_directory_with_something_else_in_it_is_refused_and_left_alone(tmp_path):
    (tmp_path / "data.mdb").write_bytes(b"not a database" * 1000)
    with pytest.raises(SetupError, match="cannot open the metadata store"):
        EmbeddedStore(tmp_path)
    assert (tmp_path / "data.mdb").read_bytes() == b"not a database" * 1000


async def test_closing_releases_the_directory(store, tmp_path):
    await put(store, b"a", b"1")
    await store.close()
    with closing(lmdb.open(str(tmp_path))) as environment, environment.begin() as reader:
        assert reader.get(b"a") == b"1"
