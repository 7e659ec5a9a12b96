import pytest

from emberfs.kv.embedded import EmbeddedStore
from tests.meta.harness import World


@pytest.fixture
async def world(tmp_path):
    world = World(EmbeddedStore(tmp_path / "kv"))
    yield world
    for server in world.servers:
        await server.stop()
    await world.store.close()


@pytest.fixture
async def client(world):
    return await world.client()
