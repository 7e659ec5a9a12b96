"""A KV in memory, under the production retry driver and optimistic transactions."""

import asyncio
from bisect import bisect_left, insort

from emberfs.kv.glance import SnapshotGlance
from emberfs.kv.optimistic import OptimisticTransaction
from emberfs.kv.retry import RetryableError, RetryingStore
from emberfs.runtime.tasks import settle

HOST = "kv"


class _Table:
    """A commit changes a copy, so every table is a snapshot."""

    def __init__(self, rows, keys):
        self._rows = rows
        self._keys = keys
        self.get = rows.get
        self.glance = SnapshotGlance()
        self.glance.rows, self.glance.release = self, lambda: None

    def copy(self):
        return _Table(self._rows.copy(), self._keys.copy())

    def range(self, begin, end, limit):
        keys = self._keys[bisect_left(self._keys, begin) : bisect_left(self._keys, end)]
        return [(key, self._rows[key]) for key in keys[:limit]]

    def put(self, key, value):
        if key not in self._rows:
            insort(self._keys, key)
        self._rows[key] = value

    def put_many(self, rows):
        for key, value in rows:
            self.put(key, value)

    def delete(self, key):
        if self._rows.pop(key, None) is not None:
            self._keys.remove(key)

    def delete_range(self, begin, end):
        for key, _ in self.range(begin, end, None):
            self.delete(key)


class Database:
    """Always durable. It has a host, so that partitions reach it."""

    def __init__(self, loop, network, latency_seconds):
        self.table = _Table({}, [])
        self.outages = 0
        self.trouble = 0.0
        """The chance that a commit conflicts for no reason, is slow, or has an unknown outcome."""
        self.loop = loop
        self.scheduler = loop.scheduler
        self._network = network
        self._latency_seconds = latency_seconds

    def latency(self):
        slow = self.trouble and self.scheduler.chance(self.trouble / 4)
        return (0.1 + self.scheduler.random.random()) * (0.5 if slow else self._latency_seconds)

    def reaches(self, process):
        return not self.outages and self._network.joins(process.name, HOST)

    def decide(self, attempt, process, answer):
        """Runs whether or not the process still waits, or lives."""
        scheduler, outcome = self.scheduler, None
        mishap = scheduler.random.randrange(3) if scheduler.chance(self.trouble) else None
        if not attempt.is_current(self.table) or mishap == 0:
            outcome = "conflict"
        elif mishap == 1:
            outcome = "unknown result, not committed"
        else:
            self.table = self.table.copy()
            attempt.apply(self.table)
            if mishap == 2 or not self.reaches(process):
                outcome = "unknown result, committed"
        if outcome:
            scheduler.note(f"kv: {outcome}", process.name)
        process.call_later(self.latency(), settle, answer, outcome)


class Store(RetryingStore):
    """One process's connection."""

    def __init__(self, database, process):
        super().__init__(process.runtime, HOST)
        self._database = database
        self._process = process

    def begin(self, timeout_seconds):
        return _Attempt(self._database, self._process)

    def glance(self):
        """Only at times, so that the simulated engine stands for both kinds."""
        database = self._database
        at_once = database.reaches(self._process) and database.scheduler.chance(0.5)
        return database.table.glance if at_once else None

    async def transact(self, body, **options):
        database = self._database

        async def slow_body(transaction):
            """So that what a transaction has read can be out of date when it returns."""
            result = await body(transaction)
            await asyncio.sleep(database.latency())
            return result

        slow = database.scheduler.chance(0.1 + database.trouble)
        return await super().transact(slow_body if slow else body, **options)

    async def _attempt(self, body, began, deadline):
        if not self._database.reaches(self._process):
            self._database.scheduler.note("kv: unavailable")
            await asyncio.sleep(0.3)
            raise RetryableError("it cannot be reached")
        return await super()._attempt(body, began, deadline)

    async def close(self):
        """It holds nothing."""


class _Attempt(OptimisticTransaction):
    __slots__ = ("_database", "_process")

    def __init__(self, database, process):
        super().__init__(database.table)
        self._database = database
        self._process = process

    async def commit(self):
        database, process = self._database, self._process
        answer = process.create_future()
        if not process.dead:
            database.loop.call_later(database.latency(), database.decide, self, process, answer)
        database.scheduler.moment(process)
        if failure := await answer:
            raise RetryableError(failure)

    def release(self):
        """A snapshot needs no release."""
