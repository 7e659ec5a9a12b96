"""Small reads and lookups that share requests."""

import asyncio
import errno
import os
from collections import Counter

import pytest

from emberfs.address import parse_cluster_url
from emberfs.client.core import Core
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Caller, Location
from emberfs.runtime import Runtime, convoy

BLOCK = 4096
DATA = os.urandom(64 * BLOCK)


@pytest.fixture
async def core(cluster):
    core = Core(Runtime(), parse_cluster_url(cluster.url), cluster.token, 90)
    yield core
    await core.close()


@pytest.fixture
def replies(monkeypatch):
    """Has `act(request, reply)` awaited before each reply to a method is handed over."""

    def intercept(wanted, act):
        call = FrameChannels.call

        async def calling(self, address, method, request, **options):
            reply = await call(self, address, method, request, **options)
            if method is wanted:
                await act(request, reply)
            return reply

        monkeypatch.setattr(FrameChannels, "call", calling)

    return intercept


async def opened(core, path):
    return await core.open(Caller(), Location(path=bytes(path)), os.O_RDONLY)


def find(core, *arguments):
    answer = asyncio.get_running_loop().create_future()
    core.lookups.find(*arguments, answer.set_result)
    return answer


async def id_of(core, path):
    return (await core.stat(Caller(), Location(path=bytes(path)))).id


async def test_reads_of_many_files_share_requests_and_each_gets_its_own_bytes(
    fs, home, core, replies
):
    files = {home / str(number): DATA[number:] for number in range(10)}
    fs.write_files(files)
    handles = [await opened(core, path) for path in files]
    requests = []

    async def note(request, reply):
        requests.append(request)

    replies(methods.READ, note)
    ranges = [(step * 1001, 1 + step * 17) for step in range(20)]
    got = await asyncio.gather(
        *(handle.read(*each, ahead=False) for handle in handles for each in ranges)
    )
    assert list(map(bytes, got)) == [
        data[offset : offset + length] for data in files.values() for offset, length in ranges
    ]
    assert 4 <= len(requests) < 20


async def test_small_reads_stay_with_one_replica_until_it_is_busy(fs, home, core, monkeypatch):
    chunk_bytes, asked, call = 1 << 20, [], FrameChannels.call
    fs.write_files({home / "file": bytes(24 * chunk_bytes)})
    handle = await opened(core, home / "file")

    async def calling(self, address, method, request, **options):
        if method is methods.READ:
            asked.append(address)
        return await call(self, address, method, request, **options)

    monkeypatch.setattr(FrameChannels, "call", calling)
    for index in range(24):
        await handle.read(index * chunk_bytes, BLOCK, ahead=False)
    assert len(set(asked)) == 1
    offsets = [index * chunk_bytes for index in range(24)] * 4
    await asyncio.gather(*(handle.read(offset, 128 << 10, ahead=False) for offset in offsets))
    assert len(set(asked)) > 1


@pytest.mark.parametrize("fault", ["flipped", "refused"])
async def test_a_shared_request_that_goes_wrong_is_repeated(fs, home, core, replies, fault):
    fs.write_files({home / "file": DATA})
    handle, seen = await opened(core, home / "file"), Counter()

    async def spoil(request, reply):
        seen["requests"] += 1
        if seen["requests"] == 1:
            if fault == "refused":
                raise RpcError(Code.INVALID, "for the sake of one of its ranges")
            reply.payload[BLOCK] ^= 1

    replies(methods.READ, spoil)
    got = await asyncio.gather(*(handle.read(n * BLOCK, BLOCK, ahead=False) for n in range(4)))
    assert b"".join(got) == DATA[: 4 * BLOCK]
    assert seen["requests"] > 1


async def test_a_cut_file_a_hole_and_a_cancelled_read_do_not_disturb_their_neighbour(
    fs, home, core
):
    fs.write_files({home / name: DATA for name in ("cut", "whole")} | {home / "sparse": b""})
    fs.truncate(home / "sparse", len(DATA))
    cut, sparse, whole = [await opened(core, home / name) for name in ("cut", "sparse", "whole")]
    fs.truncate(home / "cut", 0)
    reads = [
        asyncio.create_task(handle.read(BLOCK, 10, ahead=False))
        for handle in (whole, cut, sparse, whole)
    ]
    await asyncio.sleep(0)
    reads[0].cancel()
    got = await asyncio.gather(*reads[1:])
    assert list(map(bytes, got)) == [b"", bytes(10), DATA[BLOCK : BLOCK + 10]]


async def test_lookups_of_one_name_are_asked_once(fs, home, core, replies):
    fs.write_files({home / "file": b"abc"})
    parent, asked = await id_of(core, home), []

    async def note(request, reply):
        asked.extend(operation.at.path for operation in request.operations)

    replies(methods.EXECUTE, note)
    names = [b"file", b"absent", b"x" * 300]
    file, absent, too_long, again = await asyncio.gather(
        *(find(core, 0, 0, parent, name) for name in [*names, b"file"])
    )
    assert file.inode.size == again.inode.size == 3
    assert absent is None and too_long.errno == errno.ENAMETOOLONG
    assert asked[:3] == names and len(asked) % 3 == 0  # A slow request is sent again.


async def test_a_lookup_neither_shares_nor_outwaits_a_request_that_has_left(
    fs, home, core, replies
):
    parent, answered, go_on = await id_of(core, home), asyncio.Event(), asyncio.Event()

    async def hold_first(request, reply):
        if not answered.is_set():
            answered.set()
            await go_on.wait()

    replies(methods.EXECUTE, hold_first)
    early = [find(core, 0, 0, parent, b"new") for _ in range(convoy.ENOUGH_CALLS)]
    await answered.wait()
    fs.write_files({home / "new": b""})
    assert await asyncio.wait_for(find(core, 0, 0, parent, b"new"), 60)
    go_on.set()
    assert await early[0] is None


async def test_closing_answers_the_lookups_that_wait(core):
    waiting = [find(core, uid, 0, 1, b"name") for uid in range(3)]
    await core.close()
    assert all(answer.result().errno == errno.ENOTCONN for answer in waiting)
