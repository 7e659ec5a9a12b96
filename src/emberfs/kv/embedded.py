"""The embedded engine: LMDB in a directory that several processes of one host may share.

Bodies run on the event loop against a snapshot. Only the committer thread takes LMDB's write lock,
never across an await, and it commits all the transactions that are waiting with one sync.
"""

import asyncio
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import lmdb

from emberfs.errors import RpcError, SetupError
from emberfs.kv.glance import SnapshotGlance
from emberfs.kv.interface import Glance
from emberfs.kv.lmdb_files import Headroom, sync_names
from emberfs.kv.optimistic import OptimisticTransaction, Rows
from emberfs.kv.retry import Attempt, RetryableError, RetryingStore
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import settle
from emberfs.runtime.worker import Workers

FIRST_MAP_BYTES = 1 << 30
"""Address space only: the file is little larger than what it holds."""
MAX_SNAPSHOTS = 4096
"""Open at once, in all the processes together."""
MAX_GROUP_TRANSACTIONS = 256
_READER_CHECK_SECONDS = 1.0
_CLOSE_SECONDS = 5.0
_NEARLY_FULL_BYTES = 1 << 20


class EmbeddedStore(RetryingStore):
    """For one event loop. A process opens a directory once, and not across a fork."""

    def __init__(self, directory: Path, *, map_bytes: int = FIRST_MAP_BYTES) -> None:
        super().__init__(Runtime(), str(directory))
        self._directory = directory
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._environment = lmdb.Environment(
                str(directory),
                map_size=map_bytes,
                mode=0o700,
                max_readers=MAX_SNAPSHOTS,
                max_spare_txns=1,
                readahead=False,
            )
            self._environment.reader_check()
            # LMDB syncs its file, but not the names that lead to it.
            sync_names(directory)
        except (OSError, lmdb.Error) as error:
            raise SetupError(
                f"cannot open the metadata store in {directory} ({error}); "
                "check that the directory is emberfs's, is writable and has free space"
            ) from error
        self._headroom = Headroom(directory / "data.mdb")
        self._thread = Workers("emberfs-commit")
        self._waiting: dict[asyncio.Future[None], _Attempt] = {}
        self._committer: asyncio.Task[None] | None = None
        self._views: dict[_View, None] = {}
        self._glance = SnapshotGlance()
        self._glanced_version = -1
        self._outgrown = False
        self._readers_checked = time.monotonic()
        self._closed = False

    def begin(self, timeout_seconds: float) -> Attempt:
        self._check_open()
        try:
            view = _View(self._environment.begin())
        except lmdb.MapResizedError:
            self._outgrown = True
            self._wake_committer()
            raise RetryableError("another process grew it") from None
        except lmdb.ReadersFullError:
            self._environment.reader_check()
            raise RetryableError(f"{MAX_SNAPSHOTS} transactions are open") from None
        except lmdb.Error as error:
            raise self._failure(error) from error
        self._views[view] = None
        return _Attempt(self, view)

    def glance(self) -> Glance | None:
        if self._closed:
            return None
        try:
            transaction = self._environment.begin()
        except lmdb.Error:
            return None  # A transaction mends it, or says what is wrong.
        if (version := transaction.id()) != self._glanced_version:
            self._glance, self._glanced_version = SnapshotGlance(), version
        glance = self._glance
        glance.rows, glance.release = _View(transaction), transaction.abort
        return glance

    def holds(self, key: bytes) -> bool:
        """Without a loop, for a look before the store is used."""
        try:
            with self._environment.begin() as transaction:
                return transaction.get(key) is not None
        except lmdb.Error as error:
            raise self._failure(error) from error

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._committer:
            await asyncio.wait([self._committer], timeout=_CLOSE_SECONDS)
        self._end_views()
        # A committer that is stuck behind a stopped process would block this for as long.
        if not self._committer:
            self._thread.close()
            self._environment.close()

    async def _commit(self, attempt: "_Attempt") -> None:
        self._check_open()
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[done] = attempt
        self._wake_committer()
        try:
            await done
        finally:
            self._waiting.pop(done, None)

    def _check_open(self) -> None:
        if self._closed:
            raise RpcError(Code.UNAVAILABLE, f"the metadata store at {self._directory} is closed")

    def _wake_committer(self) -> None:
        if not self._committer:
            self._committer = asyncio.create_task(self._commit_waiting())

    async def _commit_waiting(self) -> None:
        try:
            while self._waiting or self._outgrown:
                group = list(self._waiting.items())[:MAX_GROUP_TRANSACTIONS]
                outcomes = await self._commit_group([attempt for _, attempt in group])
                for (done, _), outcome in zip(group, outcomes, strict=True):
                    self._waiting.pop(done, None)
                    settle(done, outcome)
        finally:
            self._committer = None

    async def _commit_group(self, group: list["_Attempt"]) -> list[Exception | None]:
        try:
            while True:
                if self._outgrown:
                    self._grow()
                outcomes: list[Exception | None] = []
                try:
                    if group:
                        await self._thread.run(self._write, group, outcomes)
                    return outcomes
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._outgrown = True
        except lmdb.Error as error:
            return [self._failure(error) for _ in group]
        except Exception as error:
            return [error] * len(group)

    def _write(self, group: list["_Attempt"], outcomes: list[Exception | None]) -> None:
        """On the committer thread."""
        if time.monotonic() - self._readers_checked > _READER_CHECK_SECONDS:
            # A killed process's snapshot would keep every page freed since from being reused.
            self._environment.reader_check()
            self._readers_checked = time.monotonic()
        with self._environment.begin(write=True) as writer:
            self._headroom.keep(self._environment.info()["last_pgno"])
            table = _Table(writer)
            for attempt in group:
                nothing_between = not outcomes and attempt.version + 1 == writer.id()
                if nothing_between or attempt.is_current(table):
                    attempt.apply(table)
                    outcomes.append(None)
                else:
                    outcomes.append(RetryableError("it kept conflicting with others"))

    def _grow(self) -> None:
        """On the loop and between commits, because nothing may touch the map while it moves."""
        self._outgrown = False
        self._end_views()
        # LMDB raises a size that is too small to what another process has put in use.
        self._environment.set_mapsize(2 * self._environment.info()["map_size"])

    def _end_views(self) -> None:
        for view in list(self._views):
            self._end_view(view)

    def _end_view(self, view: "_View") -> None:
        if view in self._views:
            del self._views[view]
            view.end()

    def _failure(self, error: lmdb.Error) -> RpcError:
        # LMDB reports a write that was cut short by a full disk as an I/O error.
        if isinstance(error, lmdb.DiskError) or _nearly_full(self._directory):
            return RpcError(
                Code.NO_SPACE,
                f"the disk that holds the metadata in {self._directory} is full; free space on it",
            )
        return RpcError(
            Code.UNAVAILABLE,
            f"the metadata store at {self._directory} failed ({error}); check its disk",
        )


class _View:
    """An LMDB transaction as a Snapshot."""

    __slots__ = ("get", "transaction")

    def __init__(self, transaction: "lmdb.Transaction[bytes]") -> None:
        self.transaction = transaction
        self.get: Callable[[bytes], bytes | None] = transaction.get

    def range(self, begin: bytes, end: bytes, limit: int) -> Rows:
        if self.get is _ended:
            _ended(begin)
        rows: Rows = []
        cursor = self.transaction.cursor()
        if cursor.set_range(begin):
            for row in cursor:
                if row[0] >= end:
                    break
                rows.append(row)
                if len(rows) == limit:
                    break
        return rows

    def end(self) -> None:
        self.get = _ended
        self.transaction.abort()


def _ended(key: bytes) -> bytes | None:
    raise RetryableError("it grew or closed during the transaction")


class _Table(_View):
    __slots__ = ()

    def put_many(self, rows: Rows) -> None:
        self.transaction.cursor().putmulti(rows)

    def delete(self, key: bytes) -> None:
        self.transaction.delete(key)

    def delete_range(self, begin: bytes, end: bytes) -> None:
        cursor = self.transaction.cursor()
        cursor.set_range(begin)
        # Past the last row the key is empty.
        while b"" < cursor.key() < end:
            cursor.delete()


class _Attempt(OptimisticTransaction):
    __slots__ = ("_store", "_view", "version")

    def __init__(self, store: EmbeddedStore, view: _View) -> None:
        super().__init__(view)
        self._store = store
        self._view = view
        self.version = view.transaction.id()

    async def commit(self) -> None:
        # An open snapshot would keep the commit from reusing pages.
        self.release()
        await self._store._commit(self)

    def release(self) -> None:
        self._store._end_view(self._view)


def _nearly_full(directory: Path) -> bool:
    try:
        return shutil.disk_usage(directory).free < _NEARLY_FULL_BYTES
    except OSError:
        return False
