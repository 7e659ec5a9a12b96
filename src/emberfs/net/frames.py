"""The frame codec: a header, a protobuf message, then raw payload. It does no I/O."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from emberfs.net.rpc import NO_PAYLOAD, Buffer
from emberfs.runtime.buffers import allocate
from emberfs.runtime.checksums import checksum

MAGIC = b"EF"
VERSION = 1
MAX_MESSAGE_BYTES = 16 << 20
MAX_PAYLOAD_BYTES = 48 << 20
MAX_HELLO_BYTES = 4096
STAGING_BYTES = 64 << 10

# Magic, version, kind, method, call, timeout, message bytes, payload bytes. Then comes a checksum
# of these fields and the message. Payloads have block checksums of their own.
_FIELDS = struct.Struct("<2sBBIQIII")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size


class Kind(IntEnum):
    HELLO = 1
    REQUEST = 2
    REPLY = 3
    FAILURE = 4
    RDMA = 5


class FrameError(Exception):
    """The peer broke the protocol."""


class Header(NamedTuple):
    kind: int
    method: int
    call: int
    timeout_ms: int
    message_bytes: int
    payload_bytes: int


class Receiver(Protocol):
    def place_payload(self, header: Header) -> memoryview:
        """Where the payload shall go."""

    def frame_received(self, header: Header, message: bytes, payload: memoryview) -> None: ...


def encode(
    kind: Kind,
    call: int,
    message: bytes,
    payload: Sequence[Buffer] = (),
    method: int = 0,
    timeout_ms: int = 0,
) -> list[Buffer]:
    """Raises ValueError beyond the limits."""
    payload_bytes = sum(map(len, payload))
    if len(message) > MAX_MESSAGE_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
        raise ValueError(_too_large(len(message), payload_bytes))
    fields = _FIELDS.pack(
        MAGIC, VERSION, kind, method, call, timeout_ms, len(message), payload_bytes
    )
    head = b"".join((fields, _CHECKSUM.pack(checksum(message, checksum(fields))), message))
    return [head, *payload] if payload_bytes else [head]


def _too_large(message_bytes: int, payload_bytes: int) -> str:
    return (
        f"a frame with a message of {message_bytes} bytes and a payload of {payload_bytes} "
        f"is over the limits of {MAX_MESSAGE_BYTES} and {MAX_PAYLOAD_BYTES}"
    )


class Decoder:
    """Hands out buffers to receive into, so that a payload needs no further copy."""

    def __init__(self, receiver: Receiver) -> None:
        self.trusted = False
        """Until it is set, only frames of a hello's size are taken."""
        self._receiver = receiver
        self._staging = allocate(STAGING_BYTES)
        self._filled = 0
        self._frame: tuple[Header, bytes] | None = None  # The one whose payload is arriving.
        self._payload = NO_PAYLOAD
        self._payload_filled = 0

    def buffer(self) -> memoryview:
        if self._frame:
            return self._payload[self._payload_filled :]
        return self._staging[self._filled :]

    def abandon(self, call: int) -> None:
        """Lets go of the place given for this call's payload, if that is still arriving."""
        if self._frame and self._frame[0].call == call:
            self._payload = allocate(len(self._payload))

    def received(self, count: int) -> None:
        """`count` bytes were put into buffer(). Raises FrameError."""
        if not self._frame:
            self._filled += count
            self._parse()
            return
        self._payload_filled += count
        if self._payload_filled == len(self._payload):
            (header, message), payload = self._frame, self._payload
            self._frame, self._payload = None, NO_PAYLOAD
            self._receiver.frame_received(header, message, payload)

    def _parse(self) -> None:
        staging, filled = self._staging, self._filled
        start, room = 0, STAGING_BYTES
        while filled - start >= HEADER_BYTES:
            header = self._header(start)
            end = start + HEADER_BYTES + header.message_bytes
            if end > filled:
                room = max(room, end - start)
                break
            message = bytes(staging[start + HEADER_BYTES : end])
            expected = checksum(message, checksum(staging[start : start + _FIELDS.size]))
            if _CHECKSUM.unpack_from(staging, start + _FIELDS.size)[0] != expected:
                raise FrameError("a frame does not match its checksum")
            start, payload = end, NO_PAYLOAD
            if header.payload_bytes:
                payload = self._receiver.place_payload(header)
                here = min(header.payload_bytes, filled - start)
                payload[:here] = staging[start : start + here]
                start += here
                if here < header.payload_bytes:
                    self._frame = header, message
                    self._payload, self._payload_filled = payload, here
                    break
            self._receiver.frame_received(header, message, payload)
        self._filled = filled - start
        if room != len(staging):
            self._staging = allocate(room)
        if self._filled and (start or self._staging is not staging):
            self._staging[: self._filled] = staging[start:filled]

    def _header(self, start: int) -> Header:
        magic, version, *fields = _FIELDS.unpack_from(self._staging, start)
        header = Header(*fields)
        if magic != MAGIC:
            raise FrameError("the peer does not speak emberfs's protocol")
        if version != VERSION:
            raise FrameError(f"the peer uses frame version {version}, and this release {VERSION}")
        if header.message_bytes > MAX_MESSAGE_BYTES or header.payload_bytes > MAX_PAYLOAD_BYTES:
            raise FrameError(_too_large(header.message_bytes, header.payload_bytes))
        if not self.trusted and (header.message_bytes > MAX_HELLO_BYTES or header.payload_bytes):
            raise FrameError("the first frame is too large for a hello")
        return header
