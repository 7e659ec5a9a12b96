"""The store, for as long as it is the one that this server started on.

A database can be emptied or swapped under a running server. That server would then give new files
the content ids of old ones, and its collector would free chunks that are in use.

Since every transaction passes here, this is also where they learn of a dump.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from emberfs.errors import RpcError
from emberfs.kv import closure
from emberfs.kv.interface import (
    DEFAULT_TIMEOUT_SECONDS,
    Glance,
    LimitError,
    Store,
    Transaction,
    decode_counter,
)
from emberfs.meta import keys
from emberfs.meta.preserving import PreservingTransaction
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_records_pb2 import DumpMark
from emberfs.runtime import Clock

T = TypeVar("T")


class PinnedStore:
    def __init__(self, clock: Clock, store: Store) -> None:
        self._clock = clock
        self._store = store
        self._identity = 0
        self._approved: Glance | None = None

    def pin(self, identity: int) -> None:
        self._identity = identity
        self._approved = None

    def glance(self) -> Glance | None:
        glance = self._store.glance()
        if glance is self._approved or glance is None:
            return glance
        get = glance.rows.get
        if get(closure.KEY) is not None or decode_counter(get(keys.STORE)) != self._identity:
            glance.release()
            return None  # A transaction says why.
        self._approved = glance
        return glance

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        preserved = crowded = False

        async def checked(kv: Transaction) -> T:
            nonlocal preserved
            identity, closed, dump = await kv.get_many((keys.STORE, closure.KEY, keys.DUMP))
            if closed is not None:
                raise closure.refusal(closed)
            if self._identity and decode_counter(identity) != self._identity:
                raise RpcError(
                    Code.UNAVAILABLE,
                    "the meta servers' store no longer holds this cluster's metadata; restore it",
                )
            if dump is None:
                return await body(kv)
            if crowded:
                kv.clear(keys.DUMP)
                return await body(kv)
            preserved = True
            return await self._preserving(kv, DumpMark.FromString(dump), body)

        try:
            return await self._store.transact(checked, timeout_seconds=timeout_seconds)
        except LimitError:
            if not preserved:
                raise
        # It may fit without the old values, and a user's work comes before the dump.
        crowded = True
        return await self._store.transact(checked, timeout_seconds=timeout_seconds)

    async def _preserving(
        self, kv: Transaction, dump: DumpMark, body: Callable[[Transaction], Awaitable[T]]
    ) -> T:
        preserving = PreservingTransaction(kv, dump.id)
        result = await body(preserving)
        await preserving.flush()
        if preserving.wrote and self._clock.wall_ns() > dump.expires_ns:
            kv.clear(keys.DUMP)
        return result

    async def close(self) -> None:
        await self._store.close()
