"""Payloads over a real queue pair, and the choice between it and TCP."""

import asyncio
import subprocess
import sys

import pytest

from emberfs.errors import RpcError
from emberfs.net.rdma import calling, queue_pair
from emberfs.net.rdma.limits import SLOT_BYTES
from emberfs.net.rdma.queue_pair import QueuePair
from emberfs.net.rdma.settings import RdmaError
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from tests.rdma.rig import MIB, PACKET_BYTES, Rig, SlowCard, pattern, sent_packets, until

pytestmark = pytest.mark.rdma


@pytest.mark.parametrize("size", [1, SLOT_BYTES, SLOT_BYTES + 1, 3 * MIB + 5])
async def test_payloads_cross_the_device_whole(size):
    async with Rig() as rig:
        channels, data = rig.dial(), pattern(size)
        await rig.write(channels, data[:7], b"", memoryview(data)[7:])
        assert await rig.read(channels, size) == data
        sink, before = memoryview(bytearray(size)), sent_packets()
        assert await rig.read(channels, size, sink=sink) is sink
        assert sent_packets() - before > size // PACKET_BYTES
        assert rig.written == [data] and sink == data


async def test_many_calls_share_the_pools_without_mixing():
    async with Rig() as rig:
        callers = [rig.dial(), rig.dial()]
        sizes = [1 + n * 9001 for n in range(40)]
        reads = [rig.read(callers[n % 2], size, n) for n, size in enumerate(sizes)]
        writes = [rig.write(callers[n % 2], pattern(size, n)) for n, size in enumerate(sizes)]
        results = await asyncio.gather(*reads, *writes)
        expected = [pattern(size, n) for n, size in enumerate(sizes)]
        assert results[:40] == expected == sorted(rig.written, key=len)


async def test_a_read_into_a_registered_buffer_passes_no_window():
    async with Rig() as rig:
        channels, buffer = rig.dial(), memoryview(bytearray(3 * MIB))
        sink = buffer[5 : 2 * MIB + 9]
        assert await rig.why_not_rdma(channels) is None
        window = rig.caller(channels)._window.view
        before = bytes(window)
        with channels.registered(buffer):
            assert await rig.read(channels, len(sink), sink=sink) is sink
            assert window == before
            assert buffer == bytes(5) + pattern(len(sink)) + bytes(MIB - 9)
            assert await rig.read(channels, 100, 1, sink=sink) == pattern(100, 1)
        assert await rig.read(channels, len(sink), 2, sink=sink) == pattern(len(sink), 2)
        assert window != before


async def test_a_late_completion_wakes_a_loop_that_has_nothing_else_to_do():
    async with Rig() as rig:
        channels = rig.dial()
        await rig.read(channels, 1)
        card = SlowCard(rig.mover)
        reading = asyncio.create_task(rig.read(channels, MIB))
        await card.reached()
        asyncio.get_running_loop().call_later(0.2, card.release)
        assert await reading == pattern(MIB)


async def test_auto_moves_to_rdma_and_leaves_small_payloads_in_their_frames():
    async with Rig("auto") as rig:
        channels = rig.dial("AUTO")
        assert await rig.read(channels, MIB) == pattern(MIB)
        await until(lambda: rig.caller(channels).ready)
        moved = rig.mover.device.moved_bytes
        assert await rig.read(channels, 4096) == pattern(4096)
        assert await rig.read(channels, MIB) == pattern(MIB)
        assert rig.mover.device.moved_bytes - moved == MIB


async def test_a_server_without_rdma_is_used_by_auto_and_refused_by_rdma():
    async with Rig("tcp") as rig:
        channels, before = rig.dial("auto"), sent_packets()
        assert "EMBERFS_TRANSPORT is tcp" in await rig.why_not_rdma(channels)
        assert await rig.read(channels, MIB) == pattern(MIB)
        with pytest.raises(RpcError, match=r"no RDMA to .*; set it to auto") as refused:
            await rig.write(rig.dial("rdma"), b"data")
        assert not refused.value.transient
        assert (rig.written, sent_packets()) == ([], before)


async def test_a_pair_that_passes_no_traffic_is_left_and_tried_again_later(monkeypatch):
    connect = QueuePair.connect

    def astray(pair, peer):
        peer.queue_pair = 0xFFFFF0
        connect(pair, peer)

    monkeypatch.setattr(calling, "FIRST_RETRY_SECONDS", 0)
    async with Rig("auto") as rig:
        channels = rig.dial("auto")
        with monkeypatch.context() as broken:
            broken.setattr(QueuePair, "connect", astray)
            broken.setattr(queue_pair, "ACK_TIMEOUT_EXPONENT", 12)
            assert await rig.read(channels, MIB) == pattern(MIB)
            assert "a probe failed" in await rig.why_not_rdma(channels)
            with pytest.raises(RpcError, match=r"a probe failed.*; check that both hosts"):
                await rig.read(rig.dial("rdma"), MIB)
        assert await rig.why_not_rdma(channels) is None


async def test_an_unreachable_address_holds_up_the_process_only_once(monkeypatch):
    async with Rig() as rig:
        monkeypatch.setattr(queue_pair, "BLOCKED_SECONDS", 0)
        monkeypatch.setattr(queue_pair, "REST_SECONDS", 3600)
        monkeypatch.setattr(rig.mover.device, "resting_until", 0.0)
        first, second = rig.mover.new_queue_pair(), rig.mover.new_queue_pair()
        second.endpoint.gid = (
            bytes.fromhex("20010db8") + bytes(11) + b"\1"
        )  # The guest has no route.
        with pytest.raises(RdmaError, match="cannot reach 2001:db8::1"):
            first.connect(second.endpoint)
        with pytest.raises(RdmaError, match="just proved unreachable"):
            second.connect(first.endpoint)
        first.close()
        second.close()


async def test_with_tls_only_an_explicit_choice_uses_rdma():
    runtime = Runtime()
    runtime.network.encrypted = True
    async with Rig("rdma") as rig, Rig("auto", runtime) as guarded:
        before = sent_packets()
        assert "bypass TLS" in await rig.why_not_rdma(rig.dial("auto", runtime=runtime))
        assert "bypass TLS" in await guarded.why_not_rdma(guarded.dial("auto"))
        assert sent_packets() == before
        assert await rig.why_not_rdma(rig.dial("rdma", runtime=runtime)) is None


async def test_a_wrong_token_gets_no_queue_pair():
    async with Rig("auto") as rig:
        with pytest.raises(RpcError) as refused:
            await rig.read(rig.dial(token="wrong"), MIB)
        assert refused.value.code == Code.UNAUTHENTICATED
        assert rig.server.gateway._mover is None


def test_loading_the_binding_leaves_logging_alone():
    program = (
        "import logging, sys; from emberfs.net.rdma.binding import verbs; verbs()\n"
        "print('pyverbs.base' in sys.modules, logging.root.handlers, logging.root.level)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True [] 30\n", done.stderr
