"""Optimistic transactions on PostgreSQL: snapshots from a pool, and commits in groups."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from hashlib import sha256
from itertools import groupby
from operator import itemgetter

from emberfs.errors import RpcError
from emberfs.kv.interface import (
    MAX_RANGE_ROWS,
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_SECONDS,
    encode_counter,
)
from emberfs.kv.optimistic import OptimisticTransaction, Rows
from emberfs.kv.postgresql.connections import Connection, Connector, Pool
from emberfs.kv.postgresql.schema import COMMIT_SECONDS, Kind, Step, pack_array, range_check
from emberfs.kv.retry import Attempt, RetryableError, RetryingStore
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks, settle

MAX_SNAPSHOTS = 7
"""A connection each. Commits have one more, so that no number of readers can hold them up."""
MAX_GROUP_STEPS = 10_000
_FENCE_PAUSE_SECONDS = 0.05
_END: Step = Kind.END, b"", None

_Range = tuple[bytes, bytes, int]


class _UnansweredError(RetryableError):
    """A commit was sent, and may yet land."""


class PostgresStore(RetryingStore):
    """For one event loop. It connects when it is first used."""

    def __init__(self, parameters: Mapping[str, str], prefix: bytes, where: str) -> None:
        """`parameters` are libpq's. `where` is for messages, and so has no password."""
        super().__init__(Runtime(), where)
        self._prefix = prefix
        self._connector = Connector(parameters, where)
        self._readers = Pool(self._connector, MAX_SNAPSHOTS)
        self._committer = _Committer(Pool(self._connector, 1), prefix)
        self._closed = False

    def begin(self, timeout_seconds: float) -> Attempt:
        self._check_open()
        return _Attempt(self, _Reader(self, timeout_seconds))

    async def close(self) -> None:
        self._closed = True
        self._readers.close()
        await self._committer.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RpcError(Code.UNAVAILABLE, f"the metadata store at {self._where} is closed")


class _Committer:
    """Sends all the transactions that are waiting in one statement, which syncs once.

    A commit whose reply was lost may still be on its way, and must not land after its retry or
    anything later. So the next commit raises the store's epoch, and the server does nothing for a
    commit that names another epoch than the current one. A retry may write nothing, so an empty
    commit goes before it. That also waits until a standby has the lost commit, if it landed.
    """

    def __init__(self, pool: Pool, prefix: bytes) -> None:
        self._pool = pool
        self._prefix = prefix
        self._waiting: dict[asyncio.Future[None], list[Step]] = {}
        self._tasks = Tasks()
        self._draining = False
        self._epoch = 0
        self._in_doubt = False
        self._closed = False

    async def commit(self, steps: list[Step]) -> None:
        """The caller bounds the time."""
        try:
            await self._submit(steps)
        except _UnansweredError:
            await self._fence()
            raise

    async def _fence(self) -> None:
        while not self._closed:
            with suppress(RetryableError):
                await self._submit([_END])
                return
            await asyncio.sleep(_FENCE_PAUSE_SECONDS)

    async def _submit(self, steps: list[Step]) -> None:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[done] = steps
        if not self._draining:
            self._draining = True
            self._tasks.spawn(self._drain())
        try:
            await done
        finally:
            self._waiting.pop(done, None)

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        self._pool.close()
        for done in self._waiting:
            settle(done, RetryableError("it was closed"))

    async def _drain(self) -> None:
        while group := self._next_group():
            outcomes: Sequence[Exception | None]
            try:
                async with asyncio.timeout(COMMIT_SECONDS):
                    outcomes = await self._send(group)
            except TimeoutError:
                outcomes = [_UnansweredError("a commit got no answer") for _ in group]
            except Exception as error:
                outcomes = [error] * len(group)
            for done, outcome in zip(group, outcomes, strict=False):
                self._waiting.pop(done, None)
                settle(done, outcome)
        self._draining = False

    def _next_group(self) -> dict[asyncio.Future[None], list[Step]]:
        group, count, size_bytes = {}, 0, 0
        for done, steps in self._waiting.items():
            group[done] = steps
            count += len(steps)
            size_bytes += sum(len(operand or b"") for _, _, operand in steps)
            if count >= MAX_GROUP_STEPS or size_bytes >= MAX_TRANSACTION_BYTES:
                break
        return group

    async def _send(self, group: dict[asyncio.Future[None], list[Step]]) -> list[Exception | None]:
        """Returns no outcomes if the epoch had changed, so that the group is sent again."""
        kinds, keys, operands = zip(*(s for steps in group.values() for s in steps), strict=True)
        connection = await self._pool.take()
        try:
            next_epoch = self._epoch + self._in_doubt
            self._in_doubt = True
            result = await connection.call(
                b"commit_group",
                self._prefix,
                self._epoch.to_bytes(8),
                next_epoch.to_bytes(8),
                bytes(kinds),
                pack_array(keys),
                pack_array(operands),
            )
        except RetryableError as error:
            raise _UnansweredError(*error.args) from None
        finally:
            self._pool.give_back(connection)
        self._in_doubt = False
        self._epoch = int.from_bytes(result.get_value(0, 0) or b"")
        return [
            None if valid else RetryableError("it kept conflicting with others")
            for valid in result.get_value(0, 1) or b""
        ]


class _Unread(Exception):
    """The reader has yet to fetch this range."""

    def __init__(self, wanted: _Range) -> None:
        self.wanted = wanted


class _Reader:
    """A Snapshot of what has been fetched so far. It takes a connection at the first fetch."""

    def __init__(self, store: PostgresStore, timeout_seconds: float) -> None:
        self._store = store
        self._prefix = store._prefix
        self._now = asyncio.get_running_loop().time
        self._deadline = self._now() + timeout_seconds
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._released = False
        self._values: dict[bytes, bytes | None] = {}
        self._ranges: dict[_Range, Rows] = {}

    def get(self, key: bytes, /) -> bytes | None:
        return self._values[key]

    def range(self, begin: bytes, end: bytes, limit: int, /) -> Rows:
        if (rows := self._ranges.get((begin, end, limit))) is None:
            raise _Unread((begin, end, limit))
        return rows.copy()

    async def fetch(self, keys: Sequence[bytes]) -> None:
        missing = [key for key in keys if key not in self._values]
        rows: Rows = []
        if len(missing) == 1:
            rows = await self._query(b"get", self._prefix + missing[0])
        elif missing:
            rows = await self._query(b"get_many", pack_array(self._prefix + k for k in missing))
        self._values.update(dict.fromkeys(missing))
        self._values.update(rows)

    async def fetch_range(self, wanted: _Range) -> None:
        begin, end, limit = wanted
        self._ranges[wanted] = await self._query(
            b"get_range", self._prefix + begin, self._prefix + end, limit.to_bytes(8)
        )

    def release(self) -> None:
        self._released = True
        # A read that a body left running gives the connection back itself, when it ends.
        if self._connection and not self._turn.locked():
            connection, self._connection = self._connection, None
            if not connection.closed:
                connection.end_snapshot()
            self._store._readers.give_back(connection)

    async def _query(self, prepared: bytes, *arguments: bytes) -> Rows:
        try:
            async with self._turn:
                connection = self._connection or await self._begin()
                async with asyncio.timeout_at(self._deadline):
                    result = await connection.call(prepared, *arguments)
        except TimeoutError:
            if self._connection:
                self._connection.failed = True
            cause = self._store._connector.failure or "a read got no answer"
            raise RetryableError(cause) from None
        finally:
            if self._released:
                self.release()
        cell, skipped = result.get_value, len(self._prefix)
        return [
            ((cell(row, 0) or b"")[skipped:], cell(row, 1) or b"") for row in range(result.ntuples)
        ]

    async def _begin(self) -> Connection:
        # Connecting may take all the time that is left: it can have several hosts to try.
        async with asyncio.timeout_at(self._deadline):
            self._connection = await self._store._readers.take()
        self._deadline = min(self._deadline, self._now() + MAX_TRANSACTION_SECONDS)
        async with asyncio.timeout_at(self._deadline):
            await self._connection.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return self._connection


class _Attempt(OptimisticTransaction):
    __slots__ = ("_reader", "_store")

    def __init__(self, store: PostgresStore, reader: _Reader) -> None:
        super().__init__(reader)
        self._store = store
        self._reader = reader

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        await self._reader.fetch((key,))
        return self._get(key, snapshot)

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]:
        await self._reader.fetch(keys)
        return await super().get_many(keys, snapshot=snapshot)

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> Rows:
        # Which stored ranges are needed depends on our writes, and on what the earlier ones held.
        while True:
            try:
                return await super().range(begin, end, limit=limit, snapshot=snapshot)
            except _Unread as unread:
                wanted = unread.wanted
            await self._reader.fetch_range(wanted)

    async def commit(self) -> None:
        self.release()
        self._store._check_open()
        await self._store._committer.commit(list(self._steps()))

    def release(self) -> None:
        self._reader.release()

    def _steps(self) -> Iterator[Step]:
        for key, value in self._seen.items():
            yield Kind.CHECK, key, None if value is None else sha256(value).digest()
        for begin, end, rows in self._seen_ranges:
            yield Kind.CHECK_RANGE, begin, range_check(self._store._prefix, end, rows)
        for begin, end in self._cleared:
            yield Kind.CLEAR_RANGE, begin, end
        for key in self._written_keys:
            write = self._writes[key]
            if not isinstance(write, list):
                yield Kind.CLEAR if write is None else Kind.SET, key, write
                continue
            for combine, alike in groupby(write, itemgetter(0)):
                operand = reduce(combine, (operand for _, operand in alike))
                yield Kind.MAX if combine is max else Kind.ADD, key, encode_counter(operand)
        yield _END
