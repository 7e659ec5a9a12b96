"""The asyncio client behind a blocking one."""

import asyncio

import pytest


@pytest.fixture
def client(cluster):
    with cluster.connect() as connected:
        yield connected


def test_gathered_calls_give_their_results_and_errors(client):
    async def sizes(aio, paths, *, return_exceptions):
        return await asyncio.gather(*map(aio.getsize, paths), return_exceptions=return_exceptions)

    client.write_files({"/run-async": b"four"})
    paths = ["/run-async", "/run-async-absent"]
    size, error = client.run_async(sizes, paths, return_exceptions=True)
    assert (size, type(error)) == (4, FileNotFoundError)
    with pytest.raises(FileNotFoundError, match="run-async-absent"):
        client.run_async(sizes, paths, return_exceptions=False)


def test_a_blocking_call_inside_is_refused_and_does_not_hang(client):
    async def misuse(_):
        client.stat("/")

    with pytest.raises(RuntimeError, match="its own thread"):
        client.run_async(misuse)
    assert client.isdir("/")
