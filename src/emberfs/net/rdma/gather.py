"""Reads a payload that lies in several buffers from front to back."""

from collections.abc import Sequence

from emberfs.net.rpc import NO_PAYLOAD, Buffer


class Gather:
    def __init__(self, payload: Sequence[Buffer]) -> None:
        self.left_bytes = sum(map(len, payload))
        self._later = iter(payload)
        self._current = NO_PAYLOAD

    def fill(self, out: memoryview) -> None:
        """`out` must not be longer than what is left."""
        self.left_bytes -= len(out)
        while out:
            source = self._current or memoryview(next(self._later))
            size = min(len(source), len(out))
            out[:size] = source[:size]
            out, self._current = out[size:], source[size:]
