"""A transfer that outlives its call touches nothing that has found another use."""

import asyncio
import signal
import sys
from contextlib import ExitStack, suppress

import pytest

from emberfs.errors import RpcError
from emberfs.net.rdma.limits import SLOT_BYTES
from emberfs.proto.common_pb2 import Code
from tests.rdma.rig import MIB, TOKEN, Rig, SlowCard, pattern, until

pytestmark = pytest.mark.rdma


@pytest.mark.parametrize("ending", ["timeout", "cancellation", "lost connection", "close"])
@pytest.mark.parametrize("registered", [False, True], ids=["ordinary", "registered"])
async def test_a_late_write_misses_a_sink_that_was_handed_back(registered, ending):
    async with Rig() as rig:
        channels, sink = rig.dial(), memoryview(bytearray(SLOT_BYTES))
        await rig.read(channels, 1)
        (connection,) = channels._connections.values()
        card = SlowCard(rig.mover)

        async def read():
            with pytest.raises((RpcError, asyncio.CancelledError)):
                await rig.read(channels, len(sink), sink=sink)
            card.finish()

        with channels.registered(sink if registered else memoryview(bytearray(1))):
            reading = asyncio.create_task(read())
            await card.reached()
            if ending == "timeout":
                # Other replies have come meanwhile, so the connection counts as alive.
                ((answer, *_),) = connection._calls.values()
                connection._expire(answer, receipts_at_start=-1)
            elif ending == "cancellation":
                reading.cancel()
            elif ending == "lost connection":
                connection.connection_lost(None)
            else:
                await channels.close()
            await reading
            if ending != "close":
                assert await rig.read(channels, MIB, 1) == pattern(MIB, 1)
        assert sink == bytes(len(sink))
        await until(rig.idle)


async def test_a_buffer_that_is_unregistered_in_mid_read_is_out_of_reach_at_once():
    async with Rig() as rig:
        channels, sink = rig.dial(), memoryview(bytearray(SLOT_BYTES))
        await rig.read(channels, 1)
        card = SlowCard(rig.mover)
        with channels.registered(sink):
            reading = asyncio.create_task(rig.read(channels, len(sink), sink=sink))
            await card.reached()
        card.finish()
        assert sink == bytes(len(sink))
        with pytest.raises(RpcError) as failed:
            await reading
        assert failed.value.transient


async def test_a_cancelled_write_never_sends_what_its_buffer_holds_later():
    async with Rig() as rig:
        channels, data = rig.dial(), bytearray(pattern(3 * MIB))
        await rig.write(channels, b"first")
        card = SlowCard(rig.mover)
        writing = asyncio.create_task(rig.write(channels, data))
        await card.reached()
        writing.cancel()
        with suppress(asyncio.CancelledError):
            await writing
        data[:] = bytes(len(data))
        card.release()
        (connection,) = rig.server.connections
        await until(lambda: not connection._running)
        await rig.write(channels, b"last")
        assert rig.written == [b"first", b"last"]
        assert list(rig.server.connections) == [connection]


@pytest.mark.parametrize("late", ["read", "write"])
async def test_the_slots_of_an_expired_request_wait_for_its_completion(late):
    async with Rig() as rig:
        channels = rig.dial()

        def call(seed):
            if late == "read":
                return asyncio.create_task(rig.read(channels, SLOT_BYTES, seed))
            return asyncio.create_task(rig.write(channels, pattern(SLOT_BYTES, seed)))

        await call(0)
        first = SlowCard(rig.mover)
        expired = call(1)
        await first.reached()
        rig.expire_requests()
        second = SlowCard(rig.mover)
        following = call(2)
        await second.reached()
        (one,), (other,) = first.held[0][-1], second.held[0][-1]
        assert one.slot != other.slot and one.remote_address != other.remote_address
        second.finish()
        first.finish()
        assert (await following or rig.written[-1]) == pattern(SLOT_BYTES, 2)
        expired.cancel()
        await until(rig.idle)


async def test_a_window_slot_is_not_filled_again_before_its_caller_has_copied_it():
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        (connection,), (answering,) = channels._connections.values(), rig.server.connections
        connection._transport.pause_reading()
        reads = asyncio.gather(*(rig.read(channels, SLOT_BYTES, seed) for seed in range(20)))
        await until(lambda: rig.reads == 21 and answering._running <= 4)
        connection._transport.resume_reading()
        assert await reads == [pattern(SLOT_BYTES, seed) for seed in range(20)]


async def test_a_failed_transfer_ends_its_connection_and_no_other():
    async with Rig() as rig:
        channels, bystander = rig.dial(), rig.dial()
        await asyncio.gather(rig.read(channels, 1), rig.read(bystander, 1))
        unharmed = rig.caller(bystander)
        rig.caller(channels)._pair.close()
        with pytest.raises(RpcError) as failed:
            await rig.read(channels, MIB)
        assert failed.value.code == Code.UNAVAILABLE
        assert await rig.read(channels, MIB) == await rig.read(bystander, MIB) == pattern(MIB)
        assert rig.caller(bystander) is unharmed


DOOMED = """
import asyncio, sys
from emberfs.net.client import FrameChannels
from emberfs.proto.methods import WRITE
from emberfs.runtime import Runtime

async def main():
    channels, payload = FrameChannels(Runtime(), sys.argv[2]), [bytes(3 << 20)]
    await channels.call(sys.argv[1], WRITE, WRITE.request(), timeout_seconds=600, payload=payload)

asyncio.run(main())
"""


async def test_a_caller_that_is_killed_in_mid_transfer_leaves_nothing_held(monkeypatch):
    monkeypatch.setenv("EMBERFS_TRANSPORT", "rdma")
    async with Rig() as rig:
        card = SlowCard(rig.mover)
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", DOOMED, rig.server.address, TOKEN
        )
        with ExitStack() as stack:
            stack.callback(child.kill)
            for _ in "read", "write":  # Of the probe.
                await card.reached()
                probe, card = card, SlowCard(rig.mover)
                probe.release()
            await card.reached()
            assert rig.server.intake._held_bytes == 3 * MIB
        card.release()
        assert await child.wait() == -signal.SIGKILL
        await until(lambda: not rig.server.connections and rig.idle())
        await until(lambda: rig.server.intake._held_bytes == 0)
        await rig.write(rig.dial(), b"alive")
        assert rig.written == [b"alive"]
