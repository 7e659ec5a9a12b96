import pytest

from tests.support import databases


@pytest.fixture
def open_store(engine_url, tmp_path):
    """Opens an empty store, and after that the same one again."""
    return lambda: databases.open_store(engine_url, directory=tmp_path / "kv")


@pytest.fixture
async def store(open_store):
    store = open_store()
    yield store
    await store.close()
