"""The one retry driver. An engine supplies attempts, and this makes a Store of them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from emberfs.errors import RpcError
from emberfs.kv.interface import (
    DEFAULT_TIMEOUT_SECONDS,
    MAX_TRANSACTION_SECONDS,
    Glance,
    Transaction,
)
from emberfs.kv.limits import LimitedTransaction
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff

T = TypeVar("T")


class RetryableError(Exception):
    """This attempt failed, or its outcome is unknown, and another may succeed."""


class Attempt(Transaction, Protocol):
    """An engine's transaction. Any call may raise RetryableError."""

    async def commit(self) -> None:
        """Called only if something was written. Cancelling it leaves the outcome unknown."""

    def release(self) -> None:
        """Called last, however the attempt ended."""


class RetryingStore(ABC):
    def __init__(self, runtime: Runtime, where: str) -> None:
        self._clock = runtime.clock
        self._random = runtime.random
        self._where = where

    @abstractmethod
    def begin(self, timeout_seconds: float) -> Attempt:
        """An engine whose reads can wait must end them after this long."""

    @abstractmethod
    async def close(self) -> None: ...

    def glance(self) -> Glance | None:
        return None

    async def transact(
        self,
        body: Callable[[Transaction], Awaitable[T]],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> T:
        now = self._clock.monotonic()
        deadline = now + timeout_seconds
        backoff = None
        while True:
            try:
                return await self._attempt(body, now, deadline)
            except RetryableError as error:
                cause = error
            if backoff:
                await backoff.pause()
            else:
                # After a conflict the winner has committed, so the first retry need not wait.
                backoff = Backoff(self._random, first_seconds=0.002, most_seconds=0.1)
                await asyncio.sleep(0)
            now = self._clock.monotonic()
            if now >= deadline:
                raise RpcError(
                    Code.UNAVAILABLE,
                    f"the metadata store at {self._where} completed no transaction "
                    f"in {timeout_seconds:g} s: {cause}",
                )

    async def _attempt(
        self, body: Callable[[Transaction], Awaitable[T]], began: float, deadline: float
    ) -> T:
        attempt = self.begin(deadline - began)
        try:
            transaction = LimitedTransaction(attempt)
            result = await body(transaction)
            now = self._clock.monotonic()
            if now - began > MAX_TRANSACTION_SECONDS:
                raise RetryableError(f"it took more than {MAX_TRANSACTION_SECONDS:g} s")
            if transaction.wrote:
                transaction.check_size()
                try:
                    async with asyncio.timeout(deadline - now):
                        await attempt.commit()
                except TimeoutError:
                    raise RetryableError("a commit got no answer") from None
            return result
        finally:
            attempt.release()
