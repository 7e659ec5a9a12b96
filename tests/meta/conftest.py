import pytest

from tests.meta.harness import World
from tests.support.databases import open_store


@pytest.fixture
async def world(engine_url, tmp_path):
    store = open_store(engine_url, directory=tmp_path / "kv")
    world = World(store)
    yield world
    for server in world.servers:
        await server.stop()
    await store.close()


@pytest.fixture
async def client(world):
    return await world.client()
