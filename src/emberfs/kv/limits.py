"""The one place where the interface's limits are enforced, in front of every engine."""

from collections.abc import Coroutine, Sequence
from typing import Any

from emberfs.kv.interface import (
    MAX_KEY_BYTES,
    MAX_PREFIX_BYTES,
    MAX_RANGE_ROWS,
    MAX_TRANSACTION_BYTES,
    MAX_VALUE_BYTES,
    LimitError,
    Transaction,
)

_COUNTER_BYTES = 8
# FoundationDB counts a range of two keys for each read and each write, besides the write itself.
_RANGE_OVERHEAD_BYTES = 2 * MAX_PREFIX_BYTES + 32
_WRITE_OVERHEAD_BYTES = _RANGE_OVERHEAD_BYTES + MAX_PREFIX_BYTES + 32


class LimitedTransaction:
    """Reads hand back the engine's own coroutine, so the checks cost no extra frame."""

    __slots__ = ("_engine", "_read_bytes", "_written_bytes")

    def __init__(self, engine: Transaction) -> None:
        self._engine = engine
        self._read_bytes = 0
        self._written_bytes = 0

    def get(self, key: bytes, *, snapshot: bool = False) -> Coroutine[Any, Any, bytes | None]:
        if not 0 < (size := len(key)) <= MAX_KEY_BYTES:
            _check_key(key)
        if not snapshot:
            self._read_bytes += 2 * size + _RANGE_OVERHEAD_BYTES
        return self._engine.get(key, snapshot=snapshot)

    def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> Coroutine[Any, Any, list[bytes | None]]:
        if keys:
            _check_key(min(keys, key=len))
            _check_key(max(keys, key=len))
        if not snapshot:
            self._read_bytes += 2 * sum(map(len, keys)) + len(keys) * _RANGE_OVERHEAD_BYTES
        return self._engine.get_many(keys, snapshot=snapshot)

    def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> Coroutine[Any, Any, list[tuple[bytes, bytes]]]:
        _check_bounds(begin, end)
        if not 0 < limit <= MAX_RANGE_ROWS:
            raise LimitError(f"a range read takes 1 to {MAX_RANGE_ROWS} rows, not {limit}")
        if not snapshot:
            self._read_bytes += len(begin) + len(end) + _RANGE_OVERHEAD_BYTES
        return self._engine.range(begin, max(begin, end), limit=limit, snapshot=snapshot)

    def set(self, key: bytes, value: bytes) -> None:
        if len(value) > MAX_VALUE_BYTES:
            raise LimitError(f"a value has at most {MAX_VALUE_BYTES} bytes, not {len(value)}")
        self._write(key, len(value))
        self._engine.set(key, value)

    def clear(self, key: bytes) -> None:
        self._write(key, MAX_PREFIX_BYTES + len(key) + 1)
        self._engine.clear(key)

    def clear_range(self, begin: bytes, end: bytes) -> None:
        _check_bounds(begin, end)
        if begin < end:
            self._written_bytes += 2 * (len(begin) + len(end) + _RANGE_OVERHEAD_BYTES)
            self._engine.clear_range(begin, end)

    def add(self, key: bytes, amount: int) -> None:
        self._write(key, _COUNTER_BYTES)
        self._engine.add(key, amount)

    def max(self, key: bytes, least: int) -> None:
        if not 0 <= least < 1 << 64:
            raise LimitError(f"a counter holds 0 to 2**64 - 1, not {least}")
        self._write(key, _COUNTER_BYTES)
        self._engine.max(key, least)

    @property
    def wrote(self) -> bool:
        return self._written_bytes > 0

    def check_size(self) -> None:
        size = self._read_bytes + self._written_bytes
        if size > MAX_TRANSACTION_BYTES:
            raise LimitError(f"a transaction has at most {MAX_TRANSACTION_BYTES} bytes, not {size}")

    def _write(self, key: bytes, value_bytes: int) -> None:
        if not 0 < (size := len(key)) <= MAX_KEY_BYTES:
            _check_key(key)
        self._written_bytes += 3 * size + value_bytes + _WRITE_OVERHEAD_BYTES
        if self._written_bytes > MAX_TRANSACTION_BYTES:
            self.check_size()


def _check_key(key: bytes) -> None:
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise LimitError(f"a key has 1 to {MAX_KEY_BYTES} bytes, not {len(key)}")


def _check_bounds(begin: bytes, end: bytes) -> None:
    # One byte more than a key, so that a range can start or end just after the longest one.
    if len(begin) > MAX_KEY_BYTES + 1 or len(end) > MAX_KEY_BYTES + 1:
        raise LimitError(f"a range's bound has at most {MAX_KEY_BYTES + 1} bytes")
