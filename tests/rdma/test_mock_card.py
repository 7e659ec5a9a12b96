"""What Soft-RoCE never does, on a card that only records what it is told."""

import asyncio
from ipaddress import IPv6Address
from unittest import mock

import pytest

from emberfs.errors import RpcError
from emberfs.net.rdma import binding, queue_pair
from emberfs.net.rdma.answering import Answerer
from emberfs.net.rdma.limits import SLOT_BYTES
from emberfs.net.rdma.ports import Port
from emberfs.net.rdma.slots import Slots
from emberfs.proto.rdma_pb2 import RdmaEndpoint, RdmaOffer, RdmaSignal
from tests.rdma.rig import until
from tests.rdma.sysfs import LINK_LOCAL


async def test_a_batch_that_fails_as_it_is_posted_ends_the_connection_before_any_reply():
    """A reply would hand the caller its buffer back, with part of the batch still on the wire."""
    gateway, send, drop, failure = mock.Mock(), mock.Mock(), mock.Mock(), None

    def post(*_):
        completion = asyncio.get_running_loop().create_future()
        completion.set_result(failure)
        return completion

    mover = gateway.mover.return_value
    mover.slots, mover.post = Slots(1), post
    mover.new_queue_pair.return_value.endpoint = RdmaEndpoint()
    mover.staging.slot.return_value = memoryview(bytearray(SLOT_BYTES))
    answerer = Answerer(gateway, mock.AsyncMock(), send, drop)
    answerer.receive(RdmaSignal(ask=True))
    await until(lambda: send.called)
    answerer.receive(RdmaSignal(join={"slots": 1}))
    await until(lambda: answerer.ready)

    failure = "the card refused it"
    with pytest.raises(RpcError):
        await answerer.push(1, RdmaOffer(target_bytes=SLOT_BYTES), [bytes(SLOT_BYTES)])
    assert drop.called
    assert mover.slots.free


@pytest.mark.parametrize(
    ("ethernet", "own_flags", "peer_flags", "is_global"),
    [(True, 0, 0, 1), (False, 0, 0, 0), (False, 1, 0, 1), (False, 0, 1, 1)],
)
def test_packets_carry_gids_if_either_port_needs_them(
    monkeypatch, ethernet, own_flags, peer_flags, is_global
):
    api = mock.Mock(PyverbsError=ZeroDivisionError)
    api.QP.return_value.qp_num = 5
    for module in binding, queue_pair:
        monkeypatch.setattr(module, "verbs", lambda: api)

    def pair(flags):
        port = Port("mlx5_0", 1, ethernet, 0, IPv6Address(LINK_LOCAL))
        device = mock.Mock(port=port, reads=16, resting_until=0)
        device.context.query_port.return_value = mock.Mock(lid=3, active_mtu=5, flags=flags)
        return queue_pair.QueuePair(device, None, None, 1, binding.Access.NONE)

    pair(own_flags).connect(pair(peer_flags).endpoint)
    assert api.AHAttr.call_args.kwargs["is_global"] == is_global
