"""Damaged files, and dumps and loads that stop at any of their steps."""

import io
import itertools
import time
from contextlib import asynccontextmanager

import lmdb
import pytest

from emberfs.admin.backup import dumping, file, loading
from emberfs.admin.backup.stores import Stores
from emberfs.cli.backup_place import Place
from emberfs.cli.services.engine import choose_engine
from emberfs.errors import SetupError
from emberfs.kv.closure import UnlessClosed, read_closure
from emberfs.kv.interface import decode_counter
from emberfs.manager.state import State
from emberfs.meta import keys
from emberfs.meta.pinned_store import PinnedStore
from emberfs.proto.manager_pb2 import ClusterRecord
from emberfs.runtime import Runtime
from tests.formats.stored import FORMAT_1, unpack

DUMP = (FORMAT_1 / "metadata.dump").read_bytes()


class Stop(Exception):
    pass


class Faulty:
    def __init__(self, store, after):
        self._store, self._after = store, after

    async def transact(self, body):
        result = await self._store.transact(body)
        return await self._after(self._store, body, result)


def faulty(stores, after):
    return Stores(Faulty(stores.manager, after), Faulty(stores.meta, after))


def stopping(stores, transactions):
    count = itertools.count(1)

    async def after(store, body, result):
        if next(count) == transactions:
            raise Stop
        return result

    return faulty(stores, after)


@asynccontextmanager
async def stores_in(directory):
    place = Place(choose_engine("embedded"), directory / "manager", directory / "meta")
    async with place.open() as stores:
        yield stores


async def load(stores, data=DUMP):
    opened = io.BytesIO(data)
    await loading.load(stores, opened, "it", file.verify(opened, "it"), networked=False)


async def counters(stores):
    """As the services read them."""
    names = keys.NEXT_INODE, keys.NEXT_SESSION, keys.FENCE_VERSION
    meta = PinnedStore(Runtime().clock, stores.meta)
    inode, session, fence = map(decode_counter, await meta.transact(lambda kv: kv.get_many(names)))
    state = await UnlessClosed(stores.manager).transact(lambda kv: State.load(kv, ClusterRecord()))
    assert (state.fence.version, state.fence.horizon, state.fence.live) == (fence, session, [])
    return inode, session, fence, state.cluster.routing_version


def test_every_damaged_or_missing_byte_is_noticed():
    assert file.verify(io.BytesIO(DUMP), "it").inodes == 15
    flipped = (DUMP[:n] + bytes([DUMP[n] ^ 1]) + DUMP[n + 1 :] for n in range(len(DUMP)))
    for damaged in itertools.chain(flipped, (DUMP[:n] for n in range(len(DUMP))), [DUMP + b"\0"]):
        with pytest.raises(SetupError):
            file.verify(io.BytesIO(damaged), "it")
    with pytest.raises(SetupError, match="upgrade emberfs"):
        file.verify(io.BytesIO(DUMP.replace(b"format 1", b"format 2", 1)), "it")


async def test_a_load_that_stops_anywhere_is_refused_by_services_and_can_be_repeated(tmp_path):
    async with stores_in(tmp_path) as stores:
        for transactions in itertools.count(1):
            with pytest.raises(Stop):
                await load(stopping(stores, transactions))
            if not await stores.meta.transact(lambda kv: kv.range(b"\0", b"\xff")):
                continue
            try:
                await counters(stores)
                break
            except SetupError as error:
                assert "has not finished" in str(error)
        assert await stores.meta.transact(lambda kv: kv.get(keys.UNCHECKED))
        with pytest.raises(SetupError, match="already holds"):
            await load(stores)


async def test_each_load_skips_past_the_last_even_if_its_commits_are_repeated(tmp_path):
    async def again(store, body, result):
        return await store.transact(body)

    async with stores_in(tmp_path / "a") as first, stores_in(tmp_path / "b") as second:
        await load(first)
        await dumping.dump(first, tmp_path / "dump", move=False, overwrite=False)
        await load(faulty(second, again))
        earlier, later = await counters(first), await counters(second)
    async with stores_in(tmp_path / "c") as third:
        await load(third, (tmp_path / "dump").read_bytes())
        latest = await counters(third)
    assert all(a < b < c for a, b, c in zip(earlier, later, latest, strict=True))
    assert latest[-1] >= earlier[-1] + (1 << 32)


async def test_a_load_notices_a_row_that_the_engine_lost(tmp_path):
    async def forget_root(kv):
        kv.clear(keys.inode(keys.ROOT))

    async def after(store, body, result):
        await store.transact(forget_root)
        return result

    async with stores_in(tmp_path) as stores:
        with pytest.raises(SetupError, match="does not read back"):
            await load(faulty(stores, after))
        assert (await stores.meta.transact(read_closure)).loading


async def test_a_load_refuses_a_clock_that_is_behind_the_dump(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    async with stores_in(tmp_path) as stores:
        with pytest.raises(SetupError, match="set the clock"):
            await load(stores)


async def test_a_move_that_fails_leaves_no_file_and_a_usable_cluster(tmp_path):
    (out := tmp_path / "out").mkdir()
    async with stores_in(unpack(tmp_path / "c").directory) as stores:
        for transactions in itertools.count(1):
            try:
                await dumping.dump(
                    stopping(stores, transactions), out / "dump", move=True, overwrite=False
                )
                break
            except Stop:
                assert not list(out.iterdir())
                for store in (stores.manager, stores.meta):
                    assert not await store.transact(read_closure)
        with pytest.raises(SetupError, match="retired"):
            await counters(stores)
        with pytest.raises(SetupError, match="a later state"):
            await load(stores)
        await load(stores, (out / "dump").read_bytes())
        await counters(stores)


@pytest.mark.parametrize("role", ["manager", "meta"])
async def test_a_load_leaves_another_programs_lmdb_alone(role, tmp_path):
    with lmdb.open(str(tmp_path / role)) as dataset, dataset.begin(write=True) as transaction:
        transaction.put(b"image-1", b"pixels")
    async with stores_in(tmp_path) as stores:
        with pytest.raises(SetupError, match="other data"):
            await load(stores)
    with lmdb.open(str(tmp_path / role)) as dataset, dataset.begin() as transaction:
        assert list(transaction.cursor()) == [(b"image-1", b"pixels")]


async def test_a_dump_overwrites_only_a_dump(tmp_path):
    async with stores_in(unpack(tmp_path / "c").directory) as stores:
        (path := tmp_path / "file").write_bytes(b"weights")
        with pytest.raises(SetupError, match="is not a dump"):
            await dumping.dump(stores, path, move=False, overwrite=True)
        assert path.read_bytes() == b"weights"
        for old in (b"", DUMP[:100]):
            path.write_bytes(old)
            await dumping.dump(stores, path, move=False, overwrite=True)
            assert file.verify(io.BytesIO(path.read_bytes()), "it").inodes == 15


async def test_an_empty_directory_goes_to_the_first_kind_of_service_that_opens_it(tmp_path):
    embedded = choose_engine("embedded")
    await embedded.opener("meta", tmp_path)().close()
    with pytest.raises(SetupError, match="holds the meta servers' store"):
        embedded.opener("manager", tmp_path)()
