"""What the networked engines do when their server is silent, killed, or shared."""

import asyncio
import itertools
from collections import Counter

import pytest

from emberfs.errors import RpcError
from emberfs.kv.interface import decode_counter
from emberfs.proto.common_pb2 import Code
from tests.kv.test_conformance import change, everything, put
from tests.support.databases import open_store


@pytest.fixture
async def store(database, prefix):
    store = open_store(database.url(prefix))
    yield store
    await store.close()


def restart(database):
    database.kill()
    database.start()


async def record_once(kv, key):
    if await kv.get(key) is None:
        kv.set(key, b"")
        kv.add(b"count", 1)


async def test_a_kill_under_load_loses_nothing_acknowledged(database, store):
    acknowledged, stopping = Counter(), False

    async def write(writer):
        for number in itertools.count():
            key = b"%d/%d" % (writer, number)
            await store.transact(lambda kv, key=key: record_once(kv, key), timeout_seconds=120)
            acknowledged[writer] += 1
            if stopping:
                return

    async def progress():
        wanted = acknowledged.total() + 100
        while acknowledged.total() < wanted:
            assert not writers.done(), writers.result()
            await asyncio.sleep(0.01)

    writers = asyncio.gather(*map(write, range(8)))
    for _ in range(2):
        await progress()
        await asyncio.to_thread(restart, database)
    await progress()
    stopping = True
    await writers
    rows = await everything(store)
    assert decode_counter(rows.pop(b"count")) == acknowledged.total()
    assert set(rows) == {b"%d/%d" % (w, n) for w in acknowledged for n in range(acknowledged[w])}


async def test_a_commit_that_the_server_dies_on_runs_again(database, store):
    await put(store, b"other")
    runs, committing = 0, asyncio.Event()

    async def body(kv):
        nonlocal runs
        await record_once(kv, b"key")
        if (runs := runs + 1) == 1:
            database.pause()
            committing.set()

    running = asyncio.create_task(store.transact(body, timeout_seconds=120))
    await committing.wait()
    await asyncio.to_thread(restart, database)
    await running
    assert runs > 1
    assert decode_counter((await everything(store))[b"count"]) == 1


@pytest.mark.parametrize("fault", ["pause", "kill"])
async def test_an_absent_server_holds_up_neither_a_call_nor_the_loop(database, store, fault):
    await put(store, b"a")
    await everything(store)
    getattr(database, fault)()

    async def write(kv):
        kv.set(b"b", b"")

    for body in (lambda kv: kv.get(b"a"), lambda kv: kv.range(b"a", b"b"), write):
        call = asyncio.create_task(store.transact(body, timeout_seconds=0.5))
        for _ in range(2):
            await asyncio.sleep(0)
        assert not call.done()
        with pytest.raises(RpcError, match=f"{database.port}|{database.directory}") as caught:
            await call
        assert caught.value.code == Code.UNAVAILABLE
    await asyncio.to_thread(database.revive)
    assert await store.transact(lambda kv: kv.get(b"a"), timeout_seconds=120) == b"old"


async def test_prefixes_and_roles_do_not_see_each_other(database, store, prefix):
    others = [open_store(database.url(prefix), "manager"), open_store(database.url(prefix + "x"))]
    for other in others:
        await put(other, b"a", b"\xff\xff")
    assert await everything(store) == {}
    await change(store, lambda kv: kv.clear_range(b"", b"\xff" * 501))
    for other in others:
        assert await other.transact(lambda kv: kv.get_many([b"a", b"\xff\xff"])) == [b"old"] * 2
        await other.close()
