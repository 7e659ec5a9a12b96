"""The store, for as long as it is the one that this server started on.

A database can be emptied or swapped under a running server. That server would then give new files
the content ids of old ones, and its collector would free chunks that are in use.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from emberfs.errors import RpcError
from emberfs.kv.interface import DEFAULT_TIMEOUT_SECONDS, Store, Transaction, decode_counter
from emberfs.meta import keys
from emberfs.proto.common_pb2 import Code

T = TypeVar("T")


class PinnedStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._identity = 0

    def pin(self, identity: int) -> None:
        self._identity = identity

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        async def checked(kv: Transaction) -> T:
            if self._identity and decode_counter(await kv.get(keys.STORE)) != self._identity:
                raise RpcError(
                    Code.UNAVAILABLE,
                    "the meta servers' store no longer holds this cluster's metadata; restore it",
                )
            return await body(kv)

        return await self._store.transact(checked, timeout_seconds=timeout_seconds)

    async def close(self) -> None:
        await self._store.close()
