"""A store that no service may use: its cluster has moved away, or it is only partly loaded."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from emberfs.errors import SetupError
from emberfs.kv.interface import DEFAULT_TIMEOUT_SECONDS, Glance, Store, Transaction
from emberfs.proto.meta_records_pb2 import Closure

T = TypeVar("T")

KEY = b"!closed"


async def read_closure(transaction: Transaction) -> Closure | None:
    stored = await transaction.get(KEY)
    return None if stored is None else Closure.FromString(stored)


def refusal(stored: bytes) -> SetupError:
    if Closure.FromString(stored).loading:
        return SetupError("a load into this store has not finished; run `emberfs load` again")
    return SetupError(
        "this store was retired by `emberfs dump --move`; use the engine that the dump was loaded "
        "into, or run `emberfs load` on that dump, also to come back here"
    )


class UnlessClosed:
    """The read conflicts with the closing, so nothing commits after it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def glance(self) -> Glance | None:
        return None

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        async def checked(kv: Transaction) -> T:
            if (stored := await kv.get(KEY)) is not None:
                raise refusal(stored)
            return await body(kv)

        return await self._store.transact(checked, timeout_seconds=timeout_seconds)

    async def close(self) -> None:
        await self._store.close()
