"""A server's transfers: its staging memory, work requests and completions, for all connections."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from emberfs.net.rdma import limits
from emberfs.net.rdma.binding import SIGNALED, Access, Opcode, attempting, verbs
from emberfs.net.rdma.device import CHECK_HOST, Device
from emberfs.net.rdma.owner import Owner, keep_for_ever
from emberfs.net.rdma.queue_pair import QueuePair
from emberfs.net.rdma.settings import RdmaError
from emberfs.net.rdma.slots import Slots

MAX_BATCH = 8
"""Work requests in one post."""

Completion = asyncio.Future[str | None]
"""Gives the cause of a failure. Either way, the card has let go of the memory by then."""

_CAUSES = {9: "the peer refused it", 10: "the peer refused its key", 12: "the peer did not answer"}


class Piece(NamedTuple):
    slot: int
    """Of the staging memory."""
    remote_address: int
    size_bytes: int


class Mover:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.slots = Slots(limits.staging_slots())
        self._loop = asyncio.get_running_loop()
        self._owner = owner = Owner()
        self._numbers = count(1)
        self._posted: dict[int, tuple[QueuePair, Completion]] = {}
        self._domain = device.new_domain(owner)
        self.staging = device.new_pool(owner, self._domain, self.slots.count, Access.LOCAL_WRITE)
        with attempting(f"make a completion queue on {device.port.device}", CHECK_HOST):
            self._channel, self._descriptor = _open_channel(owner, device)
            # Each work request holds a slot, so the queue cannot overflow.
            queue = verbs().CQ(device.context, self.slots.count, None, self._channel)
            self._completions = owner.add(queue)
            self._completions.req_notify()
        self._chain = _chain_of_requests(self.staging.local_key)
        os.set_blocking(self._descriptor, False)
        self._loop.add_reader(self._descriptor, self._wake)

    def new_queue_pair(self) -> QueuePair:
        depth = limits.MAX_WINDOW_SLOTS
        return QueuePair(self.device, self._domain, self._completions, depth, Access.NONE)

    def post(
        self, pair: QueuePair, opcode: Opcode, key: int, pieces: Sequence[Piece]
    ) -> Completion:
        number = next(self._numbers)
        completion: Completion = self._loop.create_future()
        if pair.closed:
            completion.set_result("the connection was closed")
            return completion
        self._posted[number] = pair, completion
        try:
            self._submit(pair, number, opcode, key, pieces)
        except verbs().PyverbsError as error:
            self.retire(pair, str(error))  # Part of the batch may be under way.
        return completion

    def _submit(
        self, pair: QueuePair, number: int, opcode: Opcode, key: int, pieces: Sequence[Piece]
    ) -> None:
        chain = self._chain[-len(pieces) :]
        for (request, element), (slot, remote_address, size) in zip(chain, pieces, strict=True):
            element.addr = self.staging.address + slot * limits.SLOT_BYTES
            element.length = size
            request.wr_id, request.opcode = number, opcode
            request.set_wr_rdma(key, remote_address)
        pair.handle.post_send(chain[0][0])

    def retire(self, pair: QueuePair, cause: str) -> None:
        """Destroys the queue pair, and only then fails what it had in flight."""
        pair.close()
        for number in [number for number, (its, _) in self._posted.items() if its is pair]:
            self._posted.pop(number)[1].set_result(cause)
        self._drain()  # What it left in the queue must be gone before its slots are used again.

    def _wake(self) -> None:
        with suppress(verbs().PyverbsError):  # The event may have gone with its queue pair.
            self._channel.get_cq_event(self._completions)
            self._completions.ack_events(1)
        # Before the poll, so that no completion falls between the two.
        self._completions.req_notify()
        self._drain()

    def _drain(self) -> None:
        for entry in self._completions.poll(self.slots.count)[1]:
            if entry.wr_id not in self._posted:
                continue
            if status := int(entry.status):
                self.retire(self._posted[entry.wr_id][0], _CAUSES.get(status, f"status {status}"))
            else:
                self._posted.pop(entry.wr_id)[1].set_result(None)

    def close(self) -> None:
        """After every queue pair has been retired."""
        self._loop.remove_reader(self._descriptor)
        self._owner.close()


def _chain_of_requests(local_key: int) -> list[tuple[Any, Any]]:
    """Posting copies them, so one chain serves all batches. A shorter batch posts its end.

    Only the last reports success, which on a reliable connection covers those before it.
    """
    chain: list[tuple[Any, Any]] = []
    for _ in range(MAX_BATCH):
        element = verbs().SGE(0, 0, local_key)
        request = verbs().SendWR(num_sge=1, sg=[element], send_flags=0 if chain else SIGNALED)
        request.sg_list = element  # The constructor took only a copy.
        if chain:
            request.next_wr = chain[0][0]
        chain.insert(0, (request, element))
    keep_for_ever(tuple(chain))  # Each request and its element would free the same memory.
    return chain


def _open_channel(owner: Owner, device: Device) -> tuple[Any, int]:
    if hasattr(verbs().CompChannel, "fd"):
        channel = owner.add(verbs().CompChannel(device.context))
        return channel, channel.fd
    before = _event_descriptors()
    channel = owner.add(verbs().CompChannel(device.context))
    new = _event_descriptors() - before
    if len(new) != 1:
        raise RdmaError("this pyverbs hides its completion channel", "install a later release")
    return channel, new.pop()


def _event_descriptors() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if "infinibandevent" in os.readlink(f"/proc/self/fd/{name}"):
                found.add(int(name))
    return found
