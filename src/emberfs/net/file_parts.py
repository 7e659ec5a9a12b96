"""Replies that go from the page cache to a socket uncopied."""

import os
from contextlib import suppress

from emberfs.net._sending import send_some
from emberfs.net.rpc import Buffer, FilePart, Part
from emberfs.runtime.buffers import allocate


def send_directly(socket: int, parts: list[Part]) -> list[Part]:
    """Returns what the socket did not take. An error is left for its transport to meet."""
    whole, sent = send_some(socket, parts, FilePart)
    rest = parts[whole:]
    if sent:
        part = rest[0]
        if isinstance(part, FilePart):
            rest[0] = FilePart(part.descriptor, part.offset + sent, part.size - sent)
        else:
            rest[0] = memoryview(part)[sent:]
    return rest


def in_memory(part: Part) -> Buffer:
    """What cannot be read becomes zeros, for the reader's checksums to catch."""
    if not isinstance(part, FilePart):
        return part
    buffer, filled = allocate(part.size), 0
    with suppress(OSError):
        filled = os.preadv(part.descriptor, [buffer], part.offset)
    buffer[filled:] = bytes(part.size - filled)
    return buffer
