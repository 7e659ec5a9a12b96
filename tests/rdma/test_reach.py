"""What a peer can touch, and how much it can make a process hold."""

import asyncio
import os
import resource
from contextlib import contextmanager

import pytest

from emberfs.errors import RpcError
from emberfs.net import server
from emberfs.net.rdma import answering, limits
from emberfs.net.rdma.binding import Access, Opcode
from emberfs.net.rdma.device import _devices
from emberfs.net.rdma.mover import Mover, Piece
from emberfs.net.rdma.owner import Owner
from emberfs.net.rdma.queue_pair import QueuePair
from emberfs.net.tokens import User
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.rdma_pb2 import RdmaSignal
from tests.rdma.rig import MIB, Rig, pattern, until

pytestmark = pytest.mark.rdma


async def move(mover, pair, opcode, key, address):
    """The cause of the failure, if any."""
    mover.staging.view[:64] = b"x" * 64
    return await mover.post(pair, opcode, key, [Piece(0, address, 64)])


def pair_of(rig):
    (connection,) = rig.server.connections
    return connection._rdma._pair


@pytest.mark.parametrize("opcode", Opcode, ids=lambda opcode: opcode.name)
@pytest.mark.parametrize("guard", ["queue pair", "region"])
async def test_a_server_grants_no_access_to_a_caller_who_knows_its_key(guard, opcode):
    """Each of the two guards holds when the other is taken away."""
    async with Rig() as rig:
        mover, owner = rig.mover, Owner()
        remote = Access.REMOTE_READ | Access.REMOTE_WRITE
        if guard == "queue pair":
            own = mover.new_queue_pair()
            region = mover.device.new_pool(owner, mover._domain, 1, Access.LOCAL_WRITE | remote)
        else:
            own = QueuePair(mover.device, mover._domain, mover.device.idle_queue, 1, remote)
            region = mover.staging
        other = owner.add(Mover(mover.device))
        peer = owner.add(other.new_queue_pair())
        owner.add(own).connect(peer.endpoint)
        peer.connect(own.endpoint)
        assert await move(other, peer, opcode, region.remote_key, region.address)
        assert (region.view[:64], other.staging.view[:64]) == (bytes(64), b"x" * 64)
        owner.close()


@pytest.mark.parametrize("memory", ["window", "registered buffer"])
async def test_the_keys_that_one_server_was_given_are_useless_to_another(memory):
    async with Rig() as first, Rig() as second:
        channels, buffer = first.dial(), memoryview(bytearray(4096))
        with channels.registered(buffer):
            await first.read(channels, len(buffer), sink=buffer)
            await second.read(channels, 1)
            caller = first.caller(channels)
            key, address = caller._window.remote_key, caller._window.address
            if memory == "window":
                view = caller._window.view
            else:
                ((registered, (_, key)),) = caller._loans.items()
                address, view = registered.address, buffer
            assert await move(second.mover, pair_of(second), Opcode.WRITE, key, address)
            assert view[:64] != b"x" * 64
            assert not await move(first.mover, pair_of(first), Opcode.WRITE, key, address)
            assert view[:64] == b"x" * 64


@pytest.mark.parametrize("attempt", ["read it", "write past it", "write after the block"])
async def test_a_registered_buffer_can_only_be_written_and_only_within_its_block(attempt):
    async with Rig() as rig:
        channels, memory = rig.dial(), memoryview(bytearray(200))
        with channels.registered(memory[:100]):
            await rig.read(channels, 100, sink=memory[:100])
            ((buffer, (_, key)),) = rig.caller(channels)._loans.items()
            if attempt == "read it":
                assert await move(rig.mover, pair_of(rig), Opcode.READ, key, buffer.address)
            elif attempt == "write past it":
                assert await move(rig.mover, pair_of(rig), Opcode.WRITE, key, buffer.address + 100)
        if attempt == "write after the block":
            assert await move(rig.mover, pair_of(rig), Opcode.WRITE, key, buffer.address)
        assert memory == pattern(100) + bytes(100)


async def test_a_users_token_that_is_not_in_force_gets_no_queue_pair(monkeypatch):
    monkeypatch.setattr(server, "identify", lambda *_: object.__new__(User))
    async with Rig("auto") as rig:
        with pytest.raises(RpcError) as refused:
            await rig.read(rig.dial(), MIB)
        assert refused.value.code == Code.FORBIDDEN
        assert rig.server.gateway._mover is None


@pytest.mark.parametrize(
    "signal",
    [
        RdmaSignal(),
        RdmaSignal(ask=True),
        RdmaSignal(copied=True),
        RdmaSignal(join={"slots": 1}),
        RdmaSignal(offer={"payload_bytes": 1 << 31}),
        RdmaSignal(offer={"target_address": (1 << 64) - 1}),
    ],
    ids=lambda signal: signal.WhichOneof("step"),
)
async def test_a_signal_out_of_turn_or_range_closes_the_connection(signal):
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        (connection,) = channels._connections.values()
        connection.signal(signal)
        await until(lambda: connection.failure)
        assert await rig.read(channels, 100) == pattern(100)


async def test_writes_wait_their_turn_at_the_intake_but_forwarding_does_not(monkeypatch):
    monkeypatch.setattr(server, "MAX_HELD_BYTES", MIB)
    async with Rig() as rig:
        channels, intake = rig.dial(), rig.server.intake
        rig.gate.clear()
        calls = [asyncio.create_task(rig.write(channels, bytes(MIB // 2))) for _ in range(5)]
        await until(lambda: len(rig.written) + len(intake._waiting) == 5)
        calls.append(asyncio.create_task(rig.write(channels, bytes(MIB), method=methods.FORWARD)))
        await until(lambda: len(rig.written) + len(intake._waiting) == 6)
        assert list(map(len, rig.written)) == [MIB // 2, MIB // 2, MIB]
        rig.gate.set()
        await asyncio.gather(*calls)
        assert (len(rig.written), intake._held_bytes) == (6, 0)


async def test_a_caller_that_copies_nothing_gets_no_more_replies_made(monkeypatch):
    monkeypatch.setattr(answering, "MAX_UNSENT_BYTES", MIB)
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        (connection,), (served,) = channels._connections.values(), rig.server.connections
        connection._transport.pause_reading()
        reads = asyncio.gather(*(rig.read(channels, MIB) for _ in range(7)))
        await until(lambda: not served._rdma._slots.free and rig.idle() and served._running == 5)
        assert rig.reads == 1 + 2 + 2  # The first, those in the window, and those that wait for it.
        connection._transport.resume_reading()
        assert await reads == [pattern(MIB)] * 7


async def test_requests_beyond_the_limit_are_refused_and_those_that_run_finish(monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUESTS", 2)
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        rig.gate.clear()
        reads = asyncio.gather(*(rig.read(channels, 3 * MIB) for _ in range(2)))
        await until(lambda: rig.reads == 3)
        with pytest.raises(RpcError, match="2 requests are running"):
            await rig.read(channels, 1)
        rig.gate.set()
        assert await reads == [pattern(3 * MIB)] * 2


async def test_registered_memory_has_a_ceiling_and_returns(monkeypatch):
    async with Rig() as rig:
        device = rig.mover.device
        monkeypatch.setattr(limits, "MAX_POOLED_BYTES", device.pooled_bytes + 2 * MIB)
        first = rig.dial()
        await rig.read(first, 1)
        with pytest.raises(RpcError, match="MiB of RDMA buffers already"):
            await rig.read(rig.dial(), 1)
        await first.close()
        assert await rig.read(rig.dial(), 100) == pattern(100)


async def test_a_forked_child_has_a_blank_window_in_place_of_its_parents():
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        window = rig.caller(channels)._window.view
        if not (child := os.fork()):
            os._exit(any(window[:4096]))
        assert os.waitpid(child, 0)[1] == 0
        assert any(window[:4096]) and await rig.read(channels, MIB) == pattern(MIB)


@contextmanager
def memlock(limit_bytes):
    """As a user whom the limit binds."""
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit_bytes, before[1]))
    # The kernel takes commands only under the credentials that opened the device.
    _devices.clear()
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)
        _devices.clear()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


async def test_the_usual_memlock_limit_makes_for_small_pools_and_copied_reads(caplog):
    with memlock(8 * MIB):
        async with Rig() as rig:
            channels, buffer = rig.dial(), memoryview(bytearray(16 * MIB))
            with channels.registered(buffer):
                await rig.write(channels, pattern(MIB + 1))
                await rig.read(channels, MIB + 1, sink=buffer[: MIB + 1])
    assert rig.written == [pattern(MIB + 1)] == [buffer[: MIB + 1]]
    assert "will be copied: the memlock limit of 8192 KiB" in caplog.text


async def test_too_low_a_memlock_limit_means_tcp_or_a_clear_error():
    with memlock(64 << 10):
        async with Rig() as rig:
            assert await rig.read(rig.dial("auto"), MIB) == pattern(MIB)
            with pytest.raises(RpcError, match=r"memlock limit of 64 KiB .*; raise it with"):
                await rig.read(rig.dial(), MIB)
