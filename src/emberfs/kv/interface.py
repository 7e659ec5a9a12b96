"""What services see of the key-value store, whichever engine is behind it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")

# The least that any engine allows, so that what runs on one runs on all.
MAX_KEY_BYTES = 500
MAX_VALUE_BYTES = 100_000
MAX_TRANSACTION_BYTES = 10_000_000
"""What is written and what is read without `snapshot`, with FoundationDB's overhead on each."""
MAX_PREFIX_BYTES = 50
"""What an engine that shares its database may put before every key."""
MAX_TRANSACTION_SECONDS = 5.0
"""An older attempt is abandoned, and its body runs again."""
MAX_RANGE_ROWS = 10_000

DEFAULT_TIMEOUT_SECONDS = 10.0


class LimitError(ValueError):
    """A transaction broke a limit, and wrote nothing. Retrying cannot help."""


class Transaction(Protocol):
    """Reads one snapshot, overlaid with its own writes. Keys are not empty and sort as bytes.

    It commits only if nothing that it read has changed since. A `snapshot` read is exempt, and
    writes alone never conflict.
    """

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None: ...

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]: ...

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> list[tuple[bytes, bytes]]:
        """The first rows with begin <= key < end. Fewer than `limit` means there are no more."""

    def set(self, key: bytes, value: bytes) -> None: ...

    def clear(self, key: bytes) -> None: ...

    def clear_range(self, begin: bytes, end: bytes) -> None: ...

    def add(self, key: bytes, amount: int) -> None:
        """Adds to a counter, modulo 2**64, without reading it."""

    def max(self, key: bytes, least: int) -> None:
        """Raises a counter to at least this, without reading it."""


class Snapshot(Protocol):
    def get(self, key: bytes, /) -> bytes | None: ...

    def range(self, begin: bytes, end: bytes, limit: int, /) -> list[tuple[bytes, bytes]]: ...


class Glance(Transaction, Protocol):
    """All that has been committed so far. It cannot write, and its reads never suspend."""

    rows: Snapshot
    release: Callable[[], None]
    """To be called before the holder suspends, or takes another."""


class Store(Protocol):
    def glance(self) -> Glance | None:
        """None unless the engine can answer without waiting; then use `transact`.

        The same object comes back only if nothing has been committed since, by any process. So
        what was worked out from it still holds.
        """

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        """Runs `body` serializably; its writes are durable on return, and dropped if it raises.

        It runs again after a conflict, and after a commit whose outcome is unknown, so it must be
        idempotent and have no side effects. Raises RpcError: UNAVAILABLE when the time is up (the
        writes may still land), NO_SPACE when the engine's disk is full.
        """

    async def close(self) -> None: ...


def encode_counter(value: int) -> bytes:
    """Eight bytes, little-endian, as FoundationDB's atomic operations have it."""
    return (value % (1 << 64)).to_bytes(8, "little")


def decode_counter(value: bytes | None) -> int:
    """A missing counter is 0."""
    return int.from_bytes(value[:8], "little") if value else 0


def prefix_range(prefix: bytes) -> tuple[bytes, bytes]:
    """The bounds of the keys that start with `prefix`, which has a byte other than 0xff."""
    stem = prefix.rstrip(b"\xff")
    return prefix, stem[:-1] + bytes([stem[-1] + 1])
