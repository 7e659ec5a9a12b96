"""The client's side of locks, on a real cluster: whatever ends a call, no lock is left held."""

import asyncio
import errno
import os
import uuid

import pytest

from emberfs.address import parse_cluster_url
from emberfs.client.core import Core
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Caller, Location, Lock
from emberfs.proto.methods import EXECUTE
from emberfs.runtime import Runtime

SHARED, EXCLUSIVE = Lock(mode=Lock.SHARED), Lock(mode=Lock.EXCLUSIVE)


class Replies:
    """Holds back or loses meta's replies to one client, after the operations took effect."""

    def __init__(self, core):
        self.calls = 0
        self.losing = 0
        self.arrived, self.passing = asyncio.Event(), asyncio.Event()
        self.passing.set()
        servers = core.context.batcher._servers
        self._call, servers.call = servers.call, self.call

    async def call(self, method, request, deadline):
        reply = await self._call(method, request, deadline)
        if method is EXECUTE:
            self.calls += 1
            self.arrived.set()
            await self.passing.wait()
            if self.losing:
                self.losing -= 1
                raise RpcError(Code.TIMED_OUT, "lost")
        return reply


@pytest.fixture
async def cores(cluster):
    cores = [Core(Runtime(), parse_cluster_url(cluster.url), cluster.token, 90) for _ in range(2)]
    yield cores
    for core in cores:
        await core.close()


@pytest.fixture
async def files(cores):
    at = Location(path=uuid.uuid4().hex.encode())
    return [await core.open(Caller(), at, os.O_RDWR | os.O_CREAT) for core in cores]


async def test_a_call_cancelled_after_its_grant_leaves_what_the_owner_had(cores, files):
    mine, theirs = files
    await mine.lock(Lock(mode=Lock.SHARED, start=10, end=20), wait=False)
    replies = Replies(cores[0])
    replies.passing.clear()
    call = asyncio.create_task(mine.lock(EXCLUSIVE, wait=True))
    await replies.arrived.wait()
    assert await theirs.test_lock(SHARED)
    call.cancel()
    replies.passing.set()
    await theirs.lock(SHARED, wait=True)
    await theirs.lock(Lock(mode=Lock.EXCLUSIVE, start=20), wait=True)
    held = await theirs.test_lock(EXCLUSIVE)
    assert (held.mode, held.start, held.end) == (Lock.SHARED, 10, 20)


@pytest.mark.parametrize("how", ["cancel", "interrupt", "close"])
async def test_a_wait_that_ends_gives_up_its_place(cores, files, how):
    mine, theirs = files
    await theirs.lock(EXCLUSIVE, wait=False)
    replies, interrupt = Replies(cores[0]), asyncio.get_running_loop().create_future()
    call = asyncio.create_task(mine.lock(EXCLUSIVE, wait=True, interrupt=interrupt))
    await replies.arrived.wait()
    if how == "close":
        closing = asyncio.create_task(mine.close())
        await theirs.unlock(Lock())
        await closing
    else:
        call.cancel() if how == "cancel" else interrupt.set_result(None)
    (error,) = await asyncio.gather(call, return_exceptions=True)
    assert how == "cancel" or error.errno == {"interrupt": errno.EINTR, "close": errno.EBADF}[how]
    await theirs.unlock(Lock())
    await theirs.lock(EXCLUSIVE, wait=True)


async def test_a_wait_cancelled_before_it_was_sent_takes_no_place(cores, files):
    mine, theirs = files
    await theirs.lock(EXCLUSIVE, wait=False)
    await mine.lock(Lock(mode=Lock.SHARED, flock=True), wait=False)
    replies = Replies(cores[0])
    replies.passing.clear()
    unlocking = asyncio.create_task(mine.unlock(Lock(flock=True)))
    await replies.arrived.wait()
    call = asyncio.create_task(mine.lock(EXCLUSIVE, wait=True))
    await asyncio.sleep(0.01)
    call.cancel()
    await asyncio.sleep(0.01)
    replies.passing.set()
    await unlocking
    while cores[0].context.locks:
        await asyncio.sleep(0.05)
    await theirs.unlock(Lock())
    await theirs.lock(EXCLUSIVE, wait=False)


async def test_a_request_whose_reply_is_lost_is_repeated_until_its_outcome_is_known(cores, files):
    mine, theirs = files
    replies = Replies(cores[0])
    replies.losing = 1
    await mine.lock(EXCLUSIVE, wait=False)
    await mine.write(0, b"data")
    replies.losing = 2
    await mine.unlock(Lock())
    await theirs.lock(EXCLUSIVE, wait=False)
    assert await theirs.read(0, 10) == b"data"


async def test_a_write_that_was_given_up_cannot_land_on_the_next_holders(cores, files):
    mine, theirs = files
    heads = cores[0].context.chunks._heads
    call, late = heads.call, []

    async def hold_back_once(*arguments):
        heads.call = call
        late.extend(arguments)
        raise RpcError(Code.TIMED_OUT, "still on its way")

    await mine.lock(EXCLUSIVE, wait=False)
    heads.call = hold_back_once
    await mine.write(0, b"late")
    with pytest.raises(TimeoutError):
        await mine.unlock(Lock())
    await theirs.lock(EXCLUSIVE, wait=True)
    await theirs.write(0, b"kept")
    await theirs.sync()
    await call(*late)
    assert await theirs.read(0, 4) == b"kept"
    with pytest.raises(TimeoutError):
        await mine.close()


async def test_unlocking_and_closing_cost_nothing_without_a_lock(cores, files):
    replies = Replies(cores[0])
    await files[0].unlock(Lock(owner=5))
    await files[0].close()
    assert replies.calls == 0


async def test_closing_the_client_ends_its_waits(cores, files):
    await files[1].lock(EXCLUSIVE, wait=False)
    replies = Replies(cores[0])
    call = asyncio.create_task(files[0].lock(EXCLUSIVE, wait=True))
    await replies.arrived.wait()
    await cores[0].close()
    with pytest.raises(OSError):
        await call
