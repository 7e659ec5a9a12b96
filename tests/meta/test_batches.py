import asyncio
import errno
import itertools
from contextlib import suppress
from functools import partial

import pytest

from emberfs.errors import RpcError, SetupError
from emberfs.kv.interface import encode_counter
from emberfs.meta import attributes, executor, keys, schema
from emberfs.proto import meta_pb2 as meta
from emberfs.proto.common_pb2 import Code
from tests.meta.harness import (
    OvertakenStore,
    create,
    lstat,
    mkdir,
    op,
    rename,
    rmdir,
    rmtree,
    unlink,
)


class DoubtfulStore:
    """Every commit lands, and is then retried as if its outcome were unknown."""

    def __init__(self, store):
        self._store = store

    def glance(self):
        return self._store.glance()

    async def transact(self, body, **options):
        await self._store.transact(body, **options)
        return await self._store.transact(body, **options)


async def test_operations_run_in_order_and_fail_alone(client):
    results = await client.results(
        lstat("d"), mkdir("d"), mkdir("d"), create("d/f"), op("d"), lstat("d/f")
    )
    expected = [errno.ENOENT, 0, errno.EEXIST, 0, errno.EOPNOTSUPP, 0]
    assert [result.errno for result in results] == expected


async def test_a_thousand_creates_take_a_few_commits(world, client):
    before = world.commits()
    await client.do(*(create(f"f{n}") for n in range(1000)))
    assert world.commits() - before <= 5
    assert len(await client.names("/")) == 1000


async def test_a_batch_on_a_slow_engine_is_spread_over_more_transactions(world, client):
    await client.do(create("warm"))
    before = world.commits()
    world.clock.monotonic = partial(next, itertools.count(step=0.1))
    await client.do(*(create(f"f{n}") for n in range(50)))
    assert 5 <= world.commits() - before < 50


async def test_concurrent_calls_share_commits(world, client):
    before = world.commits()
    await asyncio.gather(*(client.do(mkdir(f"d{n}")) for n in range(200)))
    assert world.commits() - before <= 5
    assert (await client.do(lstat("/"))).links == 202


async def test_reads_and_an_idle_server_write_nothing(world, client):
    await client.do(create("f"))
    before = world.commits()
    await client.do(lstat("f"), op("f", open=meta.Open(read=True)), op("/", list=meta.List()))
    await world.settle(renewing=[])
    assert world.commits() == before


async def test_a_retry_on_another_server_gets_the_first_results(world, client):
    batch = client.batch(create("a", exclusive=True), rename("a", "b"), unlink("c"))
    first = await client.send(batch)
    await client.do(unlink("b"), create("c"))
    assert await client.send(batch, world.server()) == first
    assert await client.names("/") == ["c"]


async def test_a_commit_of_unknown_outcome_applies_once(world):
    client = await world.client(world.server(store=DoubtfulStore(world.store)))
    await client.do(mkdir("a"), create("a/f", exclusive=True), rename("a", "b"), mkdir("a"))
    assert (await client.do(lstat("/"))).links == 4
    await client.do(rmtree("b"))
    assert await client.names("/") == ["a"]


async def test_a_late_duplicate_of_a_finished_request_is_refused(world, client):
    await client.do(create("f"))
    late = client.batch(unlink("f"))
    await client.send(late)
    await client.renew()
    assert not [key for key in await world.keys() if key.startswith(b"r")]
    await client.do(create("f"))
    assert (await client.send(late))[0].errno == errno.EALREADY
    assert await client.names("/") == ["f"]


async def test_a_duplicate_in_flight_while_its_result_is_dropped_does_not_apply(world, client):
    await client.do(create("f"))
    # It fails, so the original changes nothing else that the duplicate has read.
    batch = client.batch(mkdir("f"))
    store = OvertakenStore(world.store)

    async def finish_the_original():
        await client.send(batch)
        await client.renew()

    store.meanwhile = finish_the_original
    assert (await client.send(batch, world.server(store=store)))[0].errno == errno.EALREADY


async def test_a_mutation_without_a_request_id_is_refused(client):
    (result,) = await client.send(meta.Batch(session=client.session, operations=[mkdir("d")]))
    assert (result.errno, await client.names("/")) == (errno.EINVAL, [])


async def test_too_many_operations_are_refused_at_once(client):
    with pytest.raises(RpcError, match="at most 4096 operations, not 4097") as caught:
        await client.results(*[mkdir("d")] * (executor.MAX_OPERATIONS + 1))
    assert caught.value.code == Code.INVALID


async def test_a_call_that_breaks_does_not_take_its_neighbours_along(client, monkeypatch):
    monkeypatch.setattr(attributes, "_require_file", lambda node: 1 / 0)
    a, broken, b = await asyncio.gather(
        client.errno(mkdir("a")),
        client.results(mkdir("half"), op("/", widen=meta.Widen())),
        client.errno(mkdir("b")),
        return_exceptions=True,
    )
    assert (a, broken.code, b) == (0, Code.INTERNAL, 0)
    assert await client.names("/") == ["a", "b"]


async def test_a_cancelled_call_does_not_disturb_the_others(client):
    calls = [asyncio.create_task(client.do(mkdir(f"d{n}"))) for n in range(3)]
    await asyncio.sleep(0)
    calls[1].cancel()
    with suppress(asyncio.CancelledError):
        await calls[1]
    await asyncio.gather(calls[0], calls[2])
    assert await client.names("/") == ["d0", "d2"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (rename("a", "b/a"), rename("b", "a/b")),
        (rmdir("a"), mkdir("a/d")),
        (mkdir("a/d"), rmdir("a")),
        (mkdir("c"), mkdir("c")),
    ],
)
async def test_of_two_servers_clashing_calls_only_one_succeeds(world, client, first, second):
    store = OvertakenStore(world.store)
    other = await world.client(world.server(store=store))
    # Otherwise a directory's changed time stamp would reveal the clash by itself.
    world.clock.wall_ns = lambda: 0
    await other.do(mkdir("a"), mkdir("b"), mkdir("a/d"), rmdir("a/d"))
    store.meanwhile = lambda: client.do(first)
    assert await other.errno(second) != 0


async def test_two_servers_create_in_one_directory_without_conflict(world, client):
    store = OvertakenStore(world.store)
    other = await world.client(world.server(store=store))
    await client.do(mkdir("d"))
    await other.do(mkdir("e"))
    before = world.store.attempts
    store.meanwhile = lambda: client.do(mkdir("d/a"))
    b = await other.do(mkdir("d/b"))
    assert world.store.attempts == before + 2
    assert (await client.do(lstat("d/a"))).id != b.id
    assert (await client.do(lstat("d"))).links == 4


async def test_a_listing_in_pages_survives_deletes(client):
    names = [f"{n:03}" for n in range(100)]
    await client.do(*map(create, names))
    seen, more = [], True
    while more:
        request = meta.List(after=seen[-1].encode() if seen else b"", limit=7, with_inodes=True)
        (page,) = await client.results(op("/", list=request))
        assert all(entry.inode.id == entry.id for entry in page.entries)
        seen += [entry.name.decode() for entry in page.entries]
        more = page.more
        await client.do(*(unlink(entry.name) for entry in page.entries))
    assert seen == names


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("a/" * 2048, errno.ENAMETOOLONG),
        ("a\0b", errno.EINVAL),
        (99, errno.ESTALE),
        ((99, "a"), errno.ENOENT),
    ],
)
async def test_a_bad_location_is_refused(client, where, expected):
    assert await client.errno(lstat(where)) == expected


async def test_forty_symbolic_links_resolve_and_one_more_does_not(client):
    await client.do(create("0"))
    await client.do(
        *(op(f"{n + 1}", make=meta.Make(mode=0o120000, target=b"/%d" % n)) for n in range(41))
    )
    assert await client.errno(op("40", stat=meta.Stat(follow=True))) == 0
    assert await client.errno(op("41", stat=meta.Stat(follow=True))) == errno.ELOOP


async def test_only_root_makes_device_nodes(world, client):
    user = await world.client(uid=1000, gid=1000)
    device = op("null", make=meta.Make(mode=0o20666, device=259))
    assert await user.errno(device) == errno.EPERM
    assert (await client.do(device)).device == 259


async def test_a_format_from_the_future_is_not_served(world, client):
    async def upgrade(kv):
        kv.set(keys.FORMAT, encode_counter(schema.FORMAT + 1))

    await world.store.transact(upgrade)
    server = world.server()
    with pytest.raises(SetupError, match="upgrade emberfs"):
        await server.service.run()
    with pytest.raises(RpcError, match="upgrade emberfs"):
        await client.send(client.batch(mkdir("d")), server)


async def test_a_server_says_which_manager_it_waits_for(world, caplog):
    world.manager.down = True
    running = asyncio.create_task(world.server().service.run())
    while "waiting for a manager at manager:1: connection refused" not in caplog.text:
        assert not running.done()
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
