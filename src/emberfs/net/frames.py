"""The frame codec: a header, a protobuf message, then raw payload. It does no I/O."""

from typing import Final

from emberfs.net._codec import (
    HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_PAYLOAD_BYTES,
    STAGING_BYTES,
    Decoder,
    FrameError,
    Header,
    encode,
)

__all__ = [
    "HEADER_BYTES",
    "MAX_MESSAGE_BYTES",
    "MAX_PAYLOAD_BYTES",
    "STAGING_BYTES",
    "Decoder",
    "FrameError",
    "Header",
    "Kind",
    "encode",
]


class Kind:
    """Not an enum, whose members are slow to look up."""

    HELLO: Final = 1
    REQUEST: Final = 2
    REPLY: Final = 3
    FAILURE: Final = 4
    RDMA: Final = 5
