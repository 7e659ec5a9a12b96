from collections.abc import Sequence
from typing import Protocol, TypeVar

from emberfs.net.rpc import Buffer, Part, Sink

_PartT = TypeVar("_PartT", Buffer, Part)

HEADER_BYTES: int
MAX_MESSAGE_BYTES: int
MAX_PAYLOAD_BYTES: int
STAGING_BYTES: int

class FrameError(Exception): ...

class Header:
    kind: int
    method: int
    call: int
    timeout_ms: int
    payload_bytes: int

class _Receiver(Protocol):
    def place_payload(self, header: Header) -> Sink:
        """Where the payload shall go. With a list, the frame is then received without one."""

    def frame_received(self, header: Header, message: bytes, payload: memoryview) -> None: ...

def encode(
    kind: int,
    call: int,
    message: bytes,
    payload: Sequence[_PartT] = (),
    method: int = 0,
    timeout_ms: int = 0,
) -> list[_PartT]:
    """Raises ValueError beyond the limits."""

class Decoder:
    """Hands out buffers to receive into, so that a payload needs no further copy."""

    trusted: bool
    """Until it is set, only frames of a hello's size are taken."""

    def __init__(self, receiver: _Receiver) -> None: ...
    def buffer(self, sizehint: int = -1) -> memoryview: ...
    def abandon(self, call: int) -> None:
        """Lets go of the place given for this call's payload, if that is still arriving."""

    def received(self, count: int) -> None:
        """`count` bytes were put into buffer(). Raises FrameError."""
