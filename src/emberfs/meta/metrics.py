"""A meta server's metrics."""

from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter
from typing import TypeVar

from prometheus_client import Metric

from emberfs.errors import RpcError
from emberfs.kv.interface import DEFAULT_TIMEOUT_SECONDS, Glance, Store, Transaction
from emberfs.net.metrics import Monitor
from emberfs.net.rpc import Handlers
from emberfs.runtime.metrics import counter

T = TypeVar("T")


class CountingStore:
    def __init__(self, store: Store) -> None:
        self.transactions = self.retries = self.failures = 0
        self.seconds = 0.0
        self._store = store

    def glance(self) -> Glance | None:
        glance = self._store.glance()
        self.transactions += glance is not None
        return glance

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        began, tried = perf_counter(), False

        def attempt(transaction: Transaction) -> Awaitable[T]:
            nonlocal tried
            self.retries += tried
            tried = True
            return body(transaction)

        try:
            return await self._store.transact(attempt, timeout_seconds=timeout_seconds)
        except RpcError as error:
            self.failures += error.transient
            raise
        finally:
            self.transactions += 1
            self.seconds += perf_counter() - began

    async def close(self) -> None:
        await self._store.close()


class MetaMonitor(Monitor):
    def __init__(self, store: CountingStore, handlers: Handlers) -> None:
        super().__init__(handlers)
        self._store = store

    async def collect(self) -> Iterable[Metric]:
        store = self._store
        return [
            counter("meta_transactions", "Transactions that have ended.", store.transactions),
            counter("meta_transaction_seconds", "The time that they took.", store.seconds),
            counter("meta_retries", "Attempts after a conflict or a fault.", store.retries),
            counter("meta_failures", "Transactions that were given up.", store.failures),
        ]
