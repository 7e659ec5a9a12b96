import errno
from collections import Counter

import pytest

from emberfs import chunk
from emberfs.errors import RpcError
from emberfs.proto.manager_pb2 import OFFLINE, SERVING
from emberfs.proto.meta_pb2 import Layout, SetLayout
from tests.meta.harness import create, lstat, mkdir, op


def set_layout(where, **fields):
    return op(where, set_layout=SetLayout(layout=Layout(**fields)))


async def test_small_files_spread_evenly_over_the_chains(client):
    results = await client.results(*(create(f"f{n}") for n in range(48)))
    default = Layout(chunk_bytes=chunk.DEFAULT_CHUNK_BYTES, stripe=16, replicas=3)
    assert all(result.inode.layout == default for result in results)
    assert all(len(set(result.inode.content.chains)) == 16 for result in results)
    first = Counter(result.inode.content.chains[0] for result in results)
    assert first == dict.fromkeys(range(1, 25), 2)


async def test_a_layout_is_inherited_and_the_default_stripe_fits_its_table(client):
    await client.do(mkdir("d"), set_layout("d", replicas=2), set_layout("d", chunk_bytes=4096))
    file = await client.do(mkdir("d/e"), create("d/e/f"))
    assert file.layout == Layout(chunk_bytes=4096, stripe=6, replicas=2)
    assert sorted(file.content.chains) == list(range(25, 31))
    assert file.content.chunk_bytes == 4096
    assert (await client.do(lstat("d/e"))).layout == file.layout


async def test_a_server_that_has_not_heard_of_new_chains_finds_them(world, client):
    other = await world.client(world.server())
    await other.do(create("before"))
    await client.do(set_layout("/", replicas=1))
    assert (await other.do(create("after"))).layout.replicas == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"replicas": 4}, "4 replicas, but 3 disks"),
        ({"replicas": 9}, "cannot have 9 replicas; give at most 8"),
        ({"stripe": 25}, "stripe of 25 is too wide for the chain table, which has 24"),
        ({"stripe": 7, "replicas": 2}, "stripe of 7 is too wide for the chain table, which has 6"),
        ({"chunk_bytes": 5000}, "cannot have 5000 bytes"),
        ({"chunk_bytes": 32 << 20}, "from 4096 to 16777216"),
    ],
)
async def test_an_impossible_layout_is_refused_with_the_numbers(client, fields, words):
    before = await client.do(create("f"), lstat("/"))
    (result,) = await client.results(set_layout("/", **fields))
    assert result.errno == errno.EINVAL
    assert words in result.message
    assert await client.do(lstat("/")) == before


async def test_a_layout_is_set_only_on_a_directory_that_the_caller_may_write(world, client):
    await client.do(mkdir("d"), create("f"))
    user = await world.client(uid=1000, gid=1000)
    assert await user.errno(set_layout("d", stripe=1)) == errno.EACCES
    assert await client.errno(set_layout("f", stripe=1)) == errno.ENOTDIR


async def test_a_create_before_there_are_chains_can_be_retried(world, client):
    del world.manager.routing.chains[:]
    batch = client.batch(mkdir("d"), create("d/f", exclusive=True))
    with pytest.raises(RpcError, match="no chains of 3 replicas yet") as caught:
        await client.send(batch)
    assert caught.value.transient
    world.manager.add_chains(3, 4)
    assert [result.errno for result in await client.send(batch)] == [0, 0]


async def first_chains(world, client, prefix):
    """Of new files, after a heartbeat, and with no manager to ask while they are made."""
    world.manager.routing.version += 1
    world.clock.seconds += 2
    await world.servers[0].service._heartbeat()
    world.manager.down = True
    results = await client.results(*(create(f"{prefix}{n}") for n in range(64)))
    world.manager.down = False
    contents = [result.inode.content for result in results]
    firsts = {content.chains[0] for content in contents}
    assert firsts == {chain for content in contents for chain in content.chains}
    assert all(len(r.inode.content.chains) == r.inode.layout.stripe for r in results)
    return firsts


async def test_new_files_avoid_chains_without_a_quorum_while_there_are_others(world, client):
    def serve(writable):
        for chain in world.manager.routing.chains:
            chain.quorum = 2
            for at, replica in enumerate(chain.replicas):
                replica.state = SERVING if at < 1 + (chain.id in writable) else OFFLINE

    serve({3, 7, 20})
    assert await first_chains(world, client, "a") == {3, 7, 20}
    serve(set())
    assert await first_chains(world, client, "b") == set(range(1, 25))


async def test_new_files_use_chains_that_were_added(world, client):
    assert await first_chains(world, client, "a") == set(range(1, 25))
    world.manager.add_chains(3, 8)
    assert await first_chains(world, client, "b") == set(range(1, 33))
