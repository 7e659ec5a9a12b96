from secrets import token_hex

import pytest


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def folder(fs):
    fs.mkdir(path := f"/test-{token_hex(6)}")
    yield path
    fs.rmtree(path)
