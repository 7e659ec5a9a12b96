"""The buffers that a client's caller has registered."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emberfs.net.rdma.device import address_of

MAX_BUFFERS = 1024


class Registered:
    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.address = address_of(view)
        self.warned = False
        self.recalls: dict[object, Callable[[], None]] = {}
        """For each connection that has lent it to its server."""


class Registry:
    def __init__(self) -> None:
        self._buffers: list[Registered] = []

    @contextmanager
    def holding(self, view: memoryview) -> Iterator[None]:
        """Once the block has ended, no server can reach the memory."""
        if len(self._buffers) >= MAX_BUFFERS:
            raise ValueError(f"{MAX_BUFFERS} buffers are registered; use parts of a larger one")
        if not view:
            yield
            return
        self._buffers.append(buffer := Registered(view))
        process = os.getpid()
        try:
            yield
        finally:
            self._buffers.remove(buffer)
            # A forked child that leaves the block must not act on its parent's connections.
            while buffer.recalls and process == os.getpid():
                buffer.recalls.popitem()[1]()

    def find(self, sink: memoryview) -> tuple[Registered, int] | None:
        """The buffer that `sink` lies in, and the address of `sink`."""
        if self._buffers and sink:
            address = address_of(sink)
            for buffer in self._buffers:
                if 0 <= address - buffer.address <= len(buffer.view) - len(sink):
                    return buffer, address
        return None
