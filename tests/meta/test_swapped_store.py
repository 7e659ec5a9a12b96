"""A meta server works on no store but the one that describes its cluster's chunks."""

import pytest

from emberfs.errors import RpcError
from emberfs.kv.embedded import EmbeddedStore
from emberfs.meta import keys
from tests.meta.harness import World, create, unlink


@pytest.fixture
async def elsewhere(tmp_path):
    store = EmbeddedStore(tmp_path / "elsewhere")
    world = World(store)
    yield world
    for server in world.servers:
        await server.stop()
    await store.close()


async def test_a_store_swapped_under_a_running_server_frees_no_chunks(world, client, elsewhere):
    kept = await client.do(create("kept"))
    elsewhere.chains.down = True
    stranger = await elsewhere.client()
    await stranger.do(create("removed"), unlink("removed"))
    await elsewhere.settle()
    assert keys.garbage(kept.id) in await elsewhere.keys()

    ours, world.store._store = world.store._store, elsewhere.store
    await world.settle(renewing=[])
    assert world.chains.removed == []
    with pytest.raises(RpcError, match="no longer holds"):
        await client.do(create("new"))
    world.store._store = ours
    assert await client.names("/") == ["kept"]


async def test_a_new_store_that_another_cluster_joins_first_is_not_served(world):
    async def join_another(kv):
        kv.set(keys.CLUSTER, b"another")

    server = world.server()
    await server.service._prepare()
    await world.store.transact(join_another)
    with pytest.raises(RpcError, match="another cluster"):
        await world.client(server)
