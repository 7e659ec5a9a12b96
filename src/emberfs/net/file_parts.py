"""Replies that go from the page cache to a socket uncopied."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from emberfs.net._sending import send_some
from emberfs.net.rpc import Buffer, FilePart, Part
from emberfs.runtime.buffers import allocate


class DirectSender:
    """Writes past a plain TCP transport, which cannot send files. The two take turns: it begins
    only when the transport holds nothing, and takes all frames for as long as it has a backlog."""

    def __init__(self, transport: asyncio.Transport, drained: Callable[[], None]) -> None:
        self.backlog: list[Part] = []
        self._transport = transport
        self._socket: int = transport.get_extra_info("socket").fileno()
        self._drained = drained
        self._loop = asyncio.get_running_loop()
        self._watched: int | None = None  # A duplicate, since the loop has the socket itself.

    def send(self, frame: list[Part]) -> None:
        if self.backlog:
            self.backlog += [part for part in frame if len(part)]
            return
        self.backlog = frame
        if not self._transport.get_write_buffer_size():
            self._advance()
            if not self.backlog:
                return
            with suppress(OSError):  # Out of descriptors.
                self._watched = os.dup(self._socket)
                self._loop.add_writer(self._watched, self._writable)
                return
        self._hand_over()

    def _advance(self) -> bool:
        whole, sent = send_some(self._socket, self.backlog, FilePart)
        del self.backlog[:whole]
        if sent:
            part = self.backlog[0]
            if isinstance(part, FilePart):
                self.backlog[0] = FilePart(part.descriptor, part.offset + sent, part.size - sent)
            else:
                self.backlog[0] = memoryview(part)[sent:]
        return bool(whole or sent)

    def _writable(self) -> None:
        if self._transport.is_closing():
            self.stop()
        elif not (self._advance() and self.backlog):
            # Without progress, the socket or a file has failed. The transport copes with either.
            self._hand_over()
            self._drained()

    def _hand_over(self) -> None:
        rest = list(map(in_memory, self.backlog))
        self.stop()
        if rest:
            self._transport.writelines(rest)

    def stop(self) -> None:
        self.backlog = []
        if self._watched is not None:
            self._loop.remove_writer(self._watched)
            os.close(self._watched)
            self._watched = None


def in_memory(part: Part) -> Buffer:
    """What cannot be read becomes zeros, for the reader's checksums to catch."""
    if not isinstance(part, FilePart):
        return part
    buffer, filled = allocate(part.size), 0
    with suppress(OSError):
        filled = os.preadv(part.descriptor, [buffer], part.offset)
    buffer[filled:] = bytes(part.size - filled)
    return buffer
