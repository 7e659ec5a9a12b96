import pytest

from emberfs.kv.embedded import EmbeddedStore

ENGINES = {"embedded": lambda tmp_path: EmbeddedStore(tmp_path / "kv")}
"""Each opens an empty store, or the same one again when given the same directory."""


@pytest.fixture(params=ENGINES)
def open_store(request, tmp_path):
    return lambda: ENGINES[request.param](tmp_path)


@pytest.fixture
async def store(open_store):
    store = open_store()
    yield store
    await store.close()
