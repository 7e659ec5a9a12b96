"""A dump sees one moment, whatever is written while it reads."""

import random

import pytest

from emberfs.admin.backup import stores
from emberfs.admin.backup.snapshot import Snapshot
from emberfs.errors import SetupError
from emberfs.meta import keys
from emberfs.meta.pinned_store import PinnedStore
from emberfs.runtime import Runtime
from tests.support.databases import open_store


@pytest.fixture
async def store(engine_url, tmp_path):
    opened = open_store(engine_url, "meta", tmp_path)
    yield opened
    await opened.close()


async def write(store, *changes):
    """As a meta server does."""

    async def body(kv):
        for name, *arguments in changes:
            if name == "get":
                await kv.get(*arguments)
            else:
                getattr(kv, name)(*arguments)

    await PinnedStore(Runtime().clock, store).transact(body)


async def rows(store, bounds=(b"\0", b"\xff")):
    return await store.transact(lambda kv: kv.range(*bounds))


async def test_changes_between_pages_are_not_seen(store, monkeypatch):
    monkeypatch.setattr(stores, "PAGE_ROWS", 7)
    monkeypatch.setattr(stores, "XATTR_PAGE_ROWS", 3)
    dice = random.Random(1)

    def change():
        kind, number = dice.choice([b"a", b"e", b"i", b"s"]), dice.randrange(60)
        key = kind + bytes([number])
        return dice.choice(
            [
                ("set", key, dice.randbytes(dice.randrange(3))),
                ("set", key, b"\0"),
                ("clear", key),
                ("add", key, 1),
                ("max", key, dice.randrange(1 << 64)),
                ("clear_range", key, kind + bytes([number + 3])),
                ("get", key),
            ]
        )

    for _ in range(2):
        await write(store, *(change() for _ in range(400)))
        await (snapshot := Snapshot(store)).begin()
        expected = [row for row in await rows(store) if keys.is_lasting(row[0])]
        seen = []
        async for page in snapshot.pages():
            seen += page
            await write(store, *(change() for _ in range(10)))
        await snapshot.end()
        assert seen == expected and len(seen) > 50
        assert not await rows(store, keys.OLD_VALUES)
        await write(store, ("set", b"e", b""))
        assert not await rows(store, keys.OLD_VALUES)


async def test_a_dump_that_died_is_ended_by_a_writer_and_cleared_up_by_the_next(store):
    await (dead := Snapshot(store, lease_seconds=0)).begin()
    await write(store, ("set", b"e1", b""))
    await write(store, ("set", b"e2", b""))
    assert len(await rows(store, keys.OLD_VALUES)) == 1
    with pytest.raises(SetupError, match="gave up this dump"):
        await anext(dead.pages())
    await Snapshot(store, lease_seconds=3600).begin()
    assert not await rows(store, keys.OLD_VALUES)
    with pytest.raises(SetupError, match="another dump"):
        await Snapshot(store).begin()


async def test_a_change_that_is_too_large_to_keep_ends_the_dump_and_not_the_change(store):
    for part in range(2):
        await write(store, *(("set", b"a%d-%d" % (part, n), bytes(99_000)) for n in range(52)))
    await (snapshot := Snapshot(store, lease_seconds=3600)).begin()
    await write(store, ("clear_range", b"a", b"b"))
    assert not await rows(store, keys.XATTRS)
    with pytest.raises(SetupError, match="gave up this dump"):
        await anext(snapshot.pages())
