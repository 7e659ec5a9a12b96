import uuid

import pytest


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def root(fs):
    path = f"/checkpoints é {uuid.uuid4().hex}"
    yield path
    fs.rmtree(path, ignore_errors=True)
