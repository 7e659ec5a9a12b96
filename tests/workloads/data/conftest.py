import uuid

import pytest


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def home(fs, tmp_path, monkeypatch):
    """A directory with small chunks, so that samples cross them."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = f"/data-{uuid.uuid4().hex}"
    fs.mkdir(path)
    fs.set_layout(path, chunk_bytes=64 << 10)
    yield path
    fs.rmtree(path)


@pytest.fixture
def put(fs, home):
    def put(name, data):
        path = f"{home}/{name}"
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        fs.write_files({path: data})
        return path

    return put
