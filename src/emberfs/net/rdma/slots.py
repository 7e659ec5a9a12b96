"""The slots of a pool, handed out in order of arrival."""

import asyncio
from collections import deque
from typing import Any, Self, TypeVar

from emberfs.net.rdma.limits import SLOT_BYTES

T = TypeVar("T")


def piece_sizes(size_bytes: int) -> list[int]:
    return [min(SLOT_BYTES, size_bytes - start) for start in range(0, size_bytes, SLOT_BYTES)]


class Slots:
    """At most one waiter for each running request, which the server bounds."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free = deque(range(count))
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    async def take(self, count: int) -> "Loan":
        async with self._turn:
            while len(self.free) < count:
                self._returned.clear()
                await self._returned.wait()
            return Loan(self, [self.free.pop() for _ in range(count)])

    def give(self, numbers: list[int]) -> None:
        self.free += numbers
        self._returned.set()


class Loan:
    """Ends with its `with` block, or later if the card or the peer still uses the slots."""

    def __init__(self, slots: Slots, numbers: list[int]) -> None:
        self.numbers = numbers
        self._slots = slots
        self._use: asyncio.Future[Any] | None = None

    def keep_until(self, use: asyncio.Future[T]) -> asyncio.Future[T]:
        self._use = use
        return use

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._use and not self._use.done():
            self._use.add_done_callback(lambda _: self._slots.give(self.numbers))
        else:
            self._slots.give(self.numbers)
