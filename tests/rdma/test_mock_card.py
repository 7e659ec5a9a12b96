"""What Soft-RoCE never does, on a card that only records what it is told."""

import asyncio
from unittest import mock

import pytest

from emberfs.errors import RpcError
from emberfs.net.rdma.answering import Answerer
from emberfs.net.rdma.limits import SLOT_BYTES
from emberfs.net.rdma.slots import Slots
from emberfs.proto.rdma_pb2 import RdmaEndpoint, RdmaOffer, RdmaSignal
from tests.rdma.rig import until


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
