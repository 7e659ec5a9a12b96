import asyncio

import pytest

from emberfs.errors import RpcError
from emberfs.proto import meta_pb2 as meta
from tests.meta.harness import change, create, lstat, op, publish, reopen, unlink


@pytest.fixture
async def file(client):
    return await client.do(create("f"), publish("f", 1000))


async def abandon(world, operation):
    """Leaves the intent of a server that died before the chains answered; returns its batch."""
    client = await world.client(world.server())
    batch = client.batch(operation)
    world.chains.down = True
    with pytest.raises(RpcError):
        await client.send(batch)
    world.chains.down = False
    await world.servers.pop().stop()
    client.server = world.servers[0]
    return batch


async def test_growing_does_not_involve_the_chains(world, client, file):
    grown = await client.do(change("f", size=1 << 40))
    assert (grown.size, grown.content.epoch, world.chains.cuts) == (1 << 40, 0, [])
    assert grown.data_version > file.data_version


async def test_starting_a_large_file_afresh_cuts_what_was_never_published(world, client):
    file = await client.do(create("f"), op("f", widen=meta.Widen()))
    await client.do(create("f", truncate=True))
    assert world.chains.cuts == [(file.id, 1, 0)]


async def test_the_old_size_and_epoch_show_until_the_chains_have_cut(world, client, file):
    world.chains.may_cut.clear()
    call = asyncio.create_task(client.results(change("f", size=10), lstat("f")))
    await world.chains.cutting.wait()
    during = await client.do(publish("f", 2000))
    assert (during.size, during.content.epoch, call.done()) == (2000, 0, False)
    world.chains.may_cut.set()
    cut, after = (result.inode for result in await call)
    assert (cut.size, cut.content.epoch) == (10, 1)
    assert cut.data_version > during.data_version
    assert after == cut
    assert world.chains.cuts == [(file.id, 1, 10)]


async def test_a_retry_does_not_cut_what_was_written_since(world, client, file):
    batch = client.batch(create("f", truncate=True))
    first = await client.send(batch)
    await client.do(publish("f", 500, epoch=1))
    assert await client.send(batch, world.server()) == first
    assert (await client.do(lstat("f"))).size == 500
    assert world.chains.cuts == [(file.id, 1, 0)]


async def test_a_retry_finishes_what_its_first_server_began(world, client, file):
    batch = await abandon(world, change("f", size=10, mtime=meta.Time(seconds=5)))
    (result,) = await client.send(batch)
    assert (result.inode.size, result.inode.mtime.seconds) == (10, 5)
    assert world.chains.cuts == [(file.id, 1, 10)]


@pytest.mark.parametrize(
    ("operation", "size", "epoch"),
    [
        (reopen("f"), 10, 1),
        (op("f", widen=meta.Widen()), 10, 1),
        (change("f", size=50), 50, 1),
        (change("f", size=5), 5, 2),
    ],
)
async def test_a_pending_truncate_is_finished_first(world, client, file, operation, size, epoch):
    await abandon(world, change("f", size=10))
    inode = await client.do(operation)
    assert (inode.size, inode.content.epoch) == (size, epoch)
    assert world.chains.cuts[0] == (file.id, 1, 10)


async def test_any_server_finishes_an_abandoned_truncate(world, client, file):
    await abandon(world, change("f", size=10))
    await world.settle()
    assert (await client.do(lstat("f"))).size == 10


async def test_a_second_finish_that_comes_late_changes_nothing(world, client, file):
    await abandon(world, change("f", size=10))
    slow = await world.client(world.server())
    world.chains.may_cut = held = asyncio.Event()
    world.chains.cutting.clear()
    late = asyncio.create_task(slow.do(reopen("f")))
    await world.chains.cutting.wait()
    world.chains.may_cut = asyncio.Event()
    world.chains.may_cut.set()
    written = await client.do(reopen("f"), publish("f", 700, epoch=1))
    held.set()
    assert await late == written


async def test_a_length_from_before_a_truncate_is_not_published(client, file):
    inode = await client.do(change("f", size=10), publish("f", 5000, epoch=0))
    assert inode.size == 10


async def test_a_removed_file_is_cut_before_it_is_freed(world, client, file):
    await abandon(world, change("f", size=10))
    await client.do(unlink("f"))
    world.chains.down = True
    await world.settle()
    world.chains.down = False
    await world.settle()
    assert (world.chains.cuts, world.chains.removed) == ([(file.id, 1, 10)], [file.id])


async def test_overwriting_many_files_takes_a_few_commits(world, client):
    names = [f"f{n}" for n in range(100)]
    await client.do(*map(create, names), *(publish(name, 9) for name in names))
    before = world.commits()
    results = await client.results(*(create(name, truncate=True) for name in [*names, "f0"]))
    assert {(result.inode.size, result.inode.content.epoch) for result in results} == {(0, 1)}
    assert len(results) == 101
    assert world.commits() - before <= 5
