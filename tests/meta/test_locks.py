import asyncio
import contextlib
import errno
import fcntl
import random

import pytest

from emberfs.chunk import LOCK_END
from emberfs.meta import lock_rows, lock_watcher, locking
from emberfs.proto import methods
from emberfs.proto.meta_pb2 import Lock, LockWatch, SetLock
from tests.fuse.lockers import range_lock
from tests.meta.harness import OvertakenStore, change, create, mkdir, op, unlink

UNLOCKED, SHARED, EXCLUSIVE = Lock.UNLOCKED, Lock.SHARED, Lock.EXCLUSIVE
KINDS = {UNLOCKED: fcntl.F_UNLCK, SHARED: fcntl.F_RDLCK, EXCLUSIVE: fcntl.F_WRLCK}


def lock(mode, owner=1, overtake=False, where="/file", **fields):
    return op(
        where, set_lock=SetLock(lock=Lock(mode=mode, owner=owner, **fields), overtake=overtake)
    )


async def granted(client, *arguments, **fields):
    (result,) = await client.results(lock(*arguments, **fields))
    assert not result.errno
    return result.lock.granted


async def lock_keys(world):
    """Apart from a file's two counters."""
    return [key for key in await world.keys() if key[:1] in b"kl" and len(key) > 10]


@pytest.fixture(autouse=True)
async def file(client):
    return (await client.do(create("/file", 0o666))).id


@pytest.fixture
async def other(world, client):
    return await world.client(world.server())


@pytest.mark.parametrize("seed", range(2))
async def test_ranges_split_merge_and_conflict_as_in_linux(world, client, tmp_path, seed):
    chance = random.Random(seed)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(tmp_path / "file", "w+")) for _ in range(4)]
        operations, expected = [], []
        for _ in range(400):
            owner, mode = chance.randrange(3), chance.choice(list(KINDS))
            start, length = chance.randrange(24), chance.randrange(9)
            operations.append(lock(mode, owner, start=start, end=length and start + length))
            try:
                range_lock(files[owner], fcntl.F_OFD_SETLK, KINDS[mode], start, length)
            except BlockingIOError:
                expected.append(False)
            else:
                expected.append(True)
            # One byte has at most one exclusive lock, so both must name the same.
            byte = chance.randrange(34)
            operations.append(
                op("/file", test_lock=Lock(mode=SHARED, owner=3, start=byte, end=byte + 1))
            )
            kind, start, length, _ = range_lock(files[3], fcntl.F_OFD_GETLK, fcntl.F_RDLCK, byte, 1)
            expected.append(
                kind == fcntl.F_UNLCK or (start, start + length if length else LOCK_END)
            )
    outcomes = [result.lock for result in await client.results(*operations)]
    assert [each.granted for each in outcomes[::2]] == expected[::2]
    found = [each.granted or (each.obstacle.start, each.obstacle.end) for each in outcomes[1::2]]
    assert found == expected[1::2]
    await client.do(*(lock(UNLOCKED, owner) for owner in range(3)))
    assert await lock_keys(world) == []


async def test_two_servers_never_grant_the_same_lock(world, client):
    store = OvertakenStore(world.store)
    slow = await world.client(world.server(store=store))
    store.meanwhile = lambda: client.do(lock(SHARED))
    assert not await granted(slow, EXCLUSIVE)


async def test_waits_are_served_in_order_and_a_free_turn_cannot_be_taken(client, other):
    assert await granted(client, EXCLUSIVE)
    for number in (1, 2):
        assert not await granted(other, EXCLUSIVE, number, wait=number)
    await client.do(lock(UNLOCKED))
    assert not await granted(client, SHARED)
    assert not await granted(other, EXCLUSIVE, 2, wait=2, overtake=True)
    assert await granted(other, EXCLUSIVE, 1, wait=1)
    await other.do(lock(UNLOCKED, 1), op("/file", cancel_wait=Lock(wait=2)))
    assert await granted(client, SHARED)


async def test_a_wait_that_a_signal_ended_can_resume_its_place(client, other):
    assert await granted(client, EXCLUSIVE)
    (first, _) = await other.results(lock(EXCLUSIVE, 1, wait=1), lock(EXCLUSIVE, 2, wait=2))
    await other.do(op("/file", cancel_wait=Lock(wait=1)))
    assert not await granted(other, EXCLUSIVE, 1, wait=3, place=first.lock.place)
    await client.do(lock(UNLOCKED))
    assert not await granted(other, EXCLUSIVE, 2, wait=2)
    assert await granted(other, EXCLUSIVE, 1, wait=3)


async def test_readers_queue_behind_a_waiting_writer_until_they_overtake(client, other):
    assert await granted(client, SHARED, 1)
    assert not await granted(other, EXCLUSIVE, wait=1)
    assert await granted(client, EXCLUSIVE, 1, wait=2), "the writer is waiting for this owner"
    assert await granted(client, SHARED, 1, wait=3)
    assert not await granted(client, SHARED, 2, wait=1)
    assert await granted(client, SHARED, 2, wait=1, overtake=True)


async def test_two_readers_that_both_upgrade_do_not_wait_for_ever(client, other):
    for flock in (False, True):
        for each in (client, other):
            assert await granted(each, SHARED, flock=flock)
        assert not await granted(client, EXCLUSIVE, flock=flock, wait=1 + flock)
    assert await other.errno(lock(EXCLUSIVE, wait=1)) == errno.EDEADLK
    assert await granted(other, EXCLUSIVE, flock=True, wait=2)


async def test_a_watch_hears_of_an_unlock_through_another_server(client, other, file, monkeypatch):
    monkeypatch.setattr(lock_watcher, "HOLD_SECONDS", 200)
    assert await granted(client, EXCLUSIVE)
    for number in (7, 8):
        assert not await granted(other, EXCLUSIVE, number, wait=number)
    waits = [LockWatch.Wait(inode=file, wait=number) for number in (7, 8)]
    request = LockWatch(session=other.session, waits=waits)
    watch = asyncio.create_task(other.server.call(methods.WATCH_LOCKS, request))
    await asyncio.sleep(0.05)
    assert not watch.done()
    await client.do(lock(UNLOCKED))
    assert (await watch).waits == [7]


async def test_an_ended_sessions_locks_go_only_once_its_fence_has_drained(world, client, other):
    await other.do(*(lock(SHARED, owner) for owner in range(1100)))
    assert not await granted(other, EXCLUSIVE, wait=1)
    world.manager.drained = False
    await other.close()
    await world.settle(renewing=[client])
    assert not await granted(client, EXCLUSIVE)
    world.manager.drained = True
    await world.settle(renewing=[client])
    assert await lock_keys(world) == []
    assert await granted(client, EXCLUSIVE)


async def test_a_late_copy_of_a_request_does_not_lock_again(world, client):
    batch = client.batch(lock(EXCLUSIVE))
    await client.send(batch)
    await client.do(lock(UNLOCKED))
    await client.send(batch)
    assert await lock_keys(world) == []


async def test_nothing_of_a_files_locks_outlasts_the_file_and_the_session(world, client):
    await client.do(lock(EXCLUSIVE), unlink("/file"))
    await world.settle()
    await client.close()
    await world.settle(renewing=[])
    assert [key for key in await world.keys() if key[:1] in b"kl"] == []


async def test_locking_takes_the_rights_to_open(world, client):
    stranger = await world.client(uid=7, gid=7)
    await client.do(change("/file", mode=0o644))
    assert await stranger.errno(lock(EXCLUSIVE)) == errno.EACCES
    await stranger.do(lock(SHARED), lock(EXCLUSIVE, flock=True))
    await client.do(change("/file", mode=0o600))
    assert await stranger.errno(lock(SHARED, flock=True)) == errno.EACCES
    assert await stranger.errno(op("/file", test_lock=Lock(mode=SHARED))) == errno.EACCES
    await stranger.do(lock(UNLOCKED), lock(UNLOCKED, flock=True))


async def test_bad_requests_and_those_beyond_the_limits_are_refused(client, monkeypatch):
    await client.do(mkdir("/directory"))
    for bad in (lock(SHARED, start=5, end=5), lock(9), lock(SHARED, where="/directory")):
        assert await client.errno(bad) == errno.EINVAL
    monkeypatch.setattr(locking, "MAX_PER_OWNER", 2)
    monkeypatch.setattr(lock_rows, "MAX_PER_FILE", 3)
    await client.do(lock(SHARED, start=0, end=3), lock(SHARED, start=4, end=5))
    assert await client.errno(lock(UNLOCKED, start=1, end=2)) == errno.ENOLCK
    await client.do(lock(SHARED, 2))
    assert await client.errno(lock(SHARED, 3)) == errno.ENOLCK
    assert await client.errno(lock(EXCLUSIVE, 3, wait=1)) == errno.ENOLCK
    await client.do(lock(UNLOCKED, 2), lock(SHARED, 3))
