"""Reads that need no transaction, from an engine that can answer without waiting."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from emberfs.errors import InvariantError
from emberfs.kv.interface import MAX_RANGE_ROWS, Snapshot
from emberfs.kv.optimistic import Rows


class SnapshotGlance:
    """The engine sets both fields each time that it hands this out."""

    __slots__ = ("release", "rows")

    rows: Snapshot
    release: Callable[[], None]

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        return self.rows.get(key)

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]:
        return list(map(self.rows.get, keys))

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> Rows:
        return self.rows.range(begin, end, limit)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvariantError("a glance at the store cannot write")

    set = clear = clear_range = add = max = _refuse
