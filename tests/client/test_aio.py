"""The asyncio client."""

import asyncio
import os
import pickle

import pytest

from emberfs import aio


@pytest.fixture
async def client(cluster):
    async with await aio.connect(cluster.url, token=cluster.token) as connected:
        yield connected


async def test_files_are_written_and_read(client, home):
    lines = [b"one\n", b"x" * 600_000 + b"\n", *(b"%d\n" % n for n in range(50_000)), b"end"]
    async with await client.open(home / "f", "w+b") as file:
        await file.write(b"".join(lines))
        assert await file.seek(-3, os.SEEK_END) == file.tell()
        assert await file.read() == b"end"
        await file.seek(0)
        assert (await file.readline(2), await file.readline()) == (b"on", b"e\n")
        assert [line async for line in file] == lines[1:]
        assert await client.read_ranges([file, home / "f"], [0, 1], 2) == [b"on", b"ne"]
    assert [entry.name async for entry in client.scandir(home)] == ["f"]
    assert [level async for level in client.walk(home)] == [(str(home), [], ["f"])]
    with pytest.raises(ValueError, match="add 'b'"):
        await client.open(home / "f", "w")


async def test_overlapping_calls_take_turns_at_the_position(client, home):
    pieces = [bytes([number]) * 50_000 for number in range(20)]
    async with await client.open(home / "f", "w+b") as file:
        await asyncio.gather(*map(file.write, pieces))
        await file.seek(0)
        assert await asyncio.gather(*(file.read(50_000) for _ in pieces)) == pieces


async def test_a_blocking_client_works_inside_a_running_loop(cluster, home):
    with cluster.connect() as fs:
        assert fs.listdir(home) == []


async def test_a_file_pickles_with_its_position(client, home):
    await client.write_files({home / "f": b"abcdef"})
    async with await client.open(home / "f") as file:
        await file.read(2)
        copied_client, copied = pickle.loads(pickle.dumps((client, file)))
    async with copied_client, copied:
        assert await asyncio.gather(copied.read(2), copied.read(2)) == [b"cd", b"ef"]


async def test_a_client_refuses_a_second_running_loop(client, home):
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, client.stat(home))


async def test_closing_the_client_saves_open_files(client, other, home):
    file = await client.open(home / "f", "wb")
    await file.write(b"kept")
    await client.close()
    assert other.read_files([home / "f"]) == [b"kept"]
    await file.close()


def test_writes_that_die_with_their_loop_are_reported(python):
    source = """
        import asyncio

        async def main():
            global file
            fs = await emberfs.aio.connect()
            file = await fs.open(HOME + "/f", "wb")
            await file.write(b"lost")

        asyncio.run(main())
        del file
    """
    assert "never closed" in python(source, quiet=False).stderr
