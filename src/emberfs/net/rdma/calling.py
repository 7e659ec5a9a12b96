"""The caller's end of a queue pair. It posts nothing; it copies when the server says so.

The server's card reaches only this connection's window, which serves nothing else for as long as
the queue pair lives, and registered buffers. So only those need a fence when a call is given up.
"""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from emberfs.net.frames import MAX_PAYLOAD_BYTES, FrameError
from emberfs.net.rdma import limits
from emberfs.net.rdma.binding import Access
from emberfs.net.rdma.gather import Gather
from emberfs.net.rdma.host import Host
from emberfs.net.rdma.limits import PROBE_BYTES
from emberfs.net.rdma.owner import Owner
from emberfs.net.rdma.queue_pair import CHECK_FABRIC, QueuePair
from emberfs.net.rdma.registry import Registered, Registry
from emberfs.net.rdma.settings import RdmaError
from emberfs.net.rdma.slots import piece_sizes
from emberfs.net.rpc import Buffer
from emberfs.proto.common_pb2 import Code
from emberfs.proto.rdma_pb2 import RdmaEndpoint, RdmaOffer, RdmaPieces, RdmaSignal, RdmaWindow
from emberfs.runtime.buffers import allocate

log = logging.getLogger(__name__)

INLINE_BYTES = 16 << 10
"""Under `auto` a payload up to this size stays in its frame, which is sent anyway."""
FIRST_RETRY_SECONDS = 15.0
MAX_RETRY_SECONDS = 900.0

_REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE


@dataclass(slots=True)
class _Transfer:
    source: Gather
    sink: memoryview | None
    target: Registered | None = None
    received: memoryview | None = None
    received_bytes: int = 0


class Caller:
    def __init__(
        self,
        host: Host,
        registry: Registry,
        address: str,
        send: Callable[[RdmaSignal], None],
        fail: Callable[[Code, str], None],
    ) -> None:
        """`fail` ends the frame connection, and calls `close`."""
        self.ready = False
        self.refusal: str | None = None
        """Why the last attempt to set up failed."""
        self._host = host
        self._registry = registry
        self._address = address
        self._send = send
        self._fail = fail
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._owner = Owner()
        self._pair: QueuePair | None = None
        self._probe: bytes | None = None
        self._transfers: dict[int, _Transfer] = {}
        self._loans: dict[Registered, tuple[Owner, int | None]] = {}

    @property
    def holding(self) -> bool:
        """Whether requests must wait for the queue pair. Under `auto` they use TCP meanwhile."""
        return self._host.required and self._pair is not None and not self.ready

    def start(self) -> None:
        """Begins to set up, unless that is under way or has failed lately."""
        if self._pair or time.monotonic() < self._retry_at:
            return
        self.refusal, self._owner = None, Owner()
        try:
            self._device = device = self._host.device()
            # A domain of its own, in which the keys of other connections mean nothing.
            self._domain = device.new_domain(self._owner)
            self._slots = limits.window_slots()
            access = Access.LOCAL_WRITE | _REMOTE
            self._window = device.new_pool(self._owner, self._domain, self._slots, access)
            pair = QueuePair(device, self._domain, device.idle_queue, 1, _REMOTE)
            self._pair = self._owner.add(pair)
        except RdmaError as error:
            self._give_up(str(error), Code.INVALID)
        else:
            self._send(RdmaSignal(ask=True))

    def begin(
        self, call: int, payload: Sequence[Buffer], sink: memoryview | None
    ) -> RdmaSignal | None:
        """The offer that goes before the request, or None if its payloads travel in frames."""
        if not (self.ready or self.holding):
            return None
        transfer = _Transfer(Gather(payload), sink)
        inline_bytes = 0 if self._host.required else INLINE_BYTES
        offer = RdmaOffer(payload_bytes=transfer.source.left_bytes, inline_bytes=inline_bytes)
        if 0 < max(offer.payload_bytes, len(sink or b"")) <= inline_bytes:
            return None
        if sink and (found := self._registry.find(sink)):
            buffer, address = found
            if (key := self._key_of(buffer)) is not None:
                transfer.target = buffer
                offer.target_key, offer.target_address, offer.target_bytes = key, address, len(sink)
        self._transfers[call] = transfer
        return RdmaSignal(offer=offer)

    def answered(self, call: int) -> memoryview | None:
        """The server has finished with the call. Returns the payload that it has delivered."""
        transfer = self._transfers.pop(call, None)
        if transfer and transfer.received and transfer.received_bytes == len(transfer.received):
            return transfer.received
        return None

    def end(self, call: int) -> None:
        """From now on, nothing touches the call's memory."""
        transfer = self._transfers.pop(call, None)
        if transfer and transfer.target and self.ready:
            self._fence()

    def _fence(self) -> None:
        self._fail(Code.UNAVAILABLE, f"left {self._address} to protect a registered buffer")

    def receive(self, call: int, signal: RdmaSignal) -> None:
        """Raises FrameError."""
        transfer = self._transfers.get(call)
        match step := signal.WhichOneof("step"):
            case "filled" if self.ready:
                if transfer:
                    self._take(transfer, signal.filled)
                self._send(RdmaSignal(copied=transfer is not None))
            case "want" if self.ready:
                if transfer:
                    for piece in self._pieces(signal.want, transfer.source.left_bytes):
                        transfer.source.fill(piece)
                self._send(RdmaSignal(copied=transfer is not None))
            case "landed" if transfer and transfer.target and transfer.sink:
                transfer.received, transfer.received_bytes = transfer.sink, len(transfer.sink)
            case "accept" if self._pair and not self._probe:
                self._join(self._pair, signal.accept)
            case "ready" if self._probe and not self.ready:
                if self._window.view[PROBE_BYTES : 2 * PROBE_BYTES] != self._probe:
                    raise FrameError("its RDMA probe came back changed")
                self.ready = True
            case "give_up" if self._pair and not self.ready:
                cause = signal.give_up.message
                self._give_up(f"it says: {cause}", signal.give_up.code)
            case _:
                raise FrameError(f"it sent the RDMA signal {step} out of turn")

    def stalled(self) -> str:
        return f"no RDMA connection to {self._address} came up in time; {CHECK_FABRIC}"

    def close(self) -> None:
        if self._pair:
            self._pair.close()
        self.ready, self._pair, self._probe = False, None, None
        self._transfers.clear()
        for buffer, (loan, _) in self._loans.items():
            buffer.recalls.pop(self, None)
            loan.close()
        self._loans.clear()
        self._owner.close()

    def _join(self, pair: QueuePair, server: RdmaEndpoint) -> None:
        # The caller connects first, so that it and not the server waits out a wrong fabric.
        try:
            pair.connect(server)
        except RdmaError as error:
            self._send(RdmaSignal(give_up={}))
            self._give_up(str(error), Code.UNAVAILABLE)
            return
        window = self._window
        window.view[:PROBE_BYTES] = self._probe = secrets.token_bytes(PROBE_BYTES)
        join = RdmaWindow(
            endpoint=pair.endpoint, address=window.address, key=window.remote_key, slots=self._slots
        )
        self._send(RdmaSignal(join=join))

    def _give_up(self, cause: str, code: Code) -> None:
        self.close()
        self.refusal = f"no RDMA to {self._address}: {cause}"
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
        self._host.report(self._address, self.refusal)
        if self._host.required:
            self._fail(code, self.refusal)

    def _take(self, transfer: _Transfer, filled: RdmaPieces) -> None:
        if transfer.received is None:
            if filled.total_bytes > MAX_PAYLOAD_BYTES:
                raise FrameError("its RDMA payload is over the limit")
            fits = transfer.sink is not None and len(transfer.sink) == filled.total_bytes
            transfer.received = transfer.sink if fits else None
        out = transfer.received = transfer.received or allocate(filled.total_bytes)
        for piece in self._pieces(filled, len(out) - transfer.received_bytes):
            start = transfer.received_bytes
            transfer.received_bytes += len(piece)
            out[start : transfer.received_bytes] = piece

    def _pieces(self, pieces: RdmaPieces, left_bytes: int) -> list[memoryview]:
        if pieces.size_bytes <= left_bytes and max(pieces.slots, default=0) < self._slots:
            sizes = piece_sizes(pieces.size_bytes)
            if len(sizes) == len(pieces.slots):
                return list(map(self._window.slot, pieces.slots, sizes))
        raise FrameError("it named bytes outside the RDMA window or the payload")

    def _key_of(self, buffer: Registered) -> int | None:
        if buffer not in self._loans:
            loan, key = Owner(), None
            try:
                key = self._device.lend(loan, self._domain, buffer.view).remote_key
            except RdmaError as error:
                if not buffer.warned:
                    log.warning("reads into a registered buffer will be copied: %s", error)
                buffer.warned = True
            self._loans[buffer] = loan, key
            buffer.recalls[self] = lambda: self._recall(buffer)
        return self._loans[buffer][1]

    def _recall(self, buffer: Registered) -> None:
        if any(transfer.target is buffer for transfer in self._transfers.values()):
            self._fence()
        else:
            self._loans.pop(buffer)[0].close()
