"""The FoundationDB engine, whose own transactions have the interface's semantics.

The binding's calls return futures, and every way that it offers to wait for one blocks. So a future
is read only after its callback, which runs on the binding's network thread, has woken the loop.
"""

import asyncio
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from emberfs.errors import RpcError, SetupError
from emberfs.kv.interface import MAX_RANGE_ROWS, LimitError, encode_counter
from emberfs.kv.retry import Attempt, RetryableError, RetryingStore
from emberfs.proto.common_pb2 import Code
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import settle

API_VERSION = 710

_TIMED_OUT = 1031
_TOO_LARGE = (2101, 2102, 2103)
_TIMEOUT_SLACK_SECONDS = 0.05
_MAX_CLUSTER_FILE_BYTES = 100_000


def load_binding() -> Any:
    """The module `fdb`, ready for use. This starts no thread, so the process may still fork."""
    try:
        import fdb
    except ImportError:
        raise SetupError(
            "FoundationDB's Python binding is not installed; "
            "run `pip install 'emberfs[foundationdb]'`"
        ) from None
    if not hasattr(fdb, "api_version"):
        raise SetupError(
            "the module `fdb` here is not FoundationDB's; "
            "run `pip uninstall fdb`, then `pip install --force-reinstall foundationdb`"
        )
    try:
        fdb.api_version(API_VERSION)
    except Exception as error:  # A missing library is a bare Exception.
        raise SetupError(_explain(str(error))) from None
    return fdb


def _explain(failure: str) -> str:
    if "Unable to locate" in failure:
        return (
            "FoundationDB's client library libfdb_c.so cannot be loaded; install the "
            "foundationdb-clients package of your cluster's release, or set LD_LIBRARY_PATH"
        )
    versions = re.search(r"supports API version (\d+), .* maximum version of (\d+)", failure)
    if not versions:
        return (
            f"FoundationDB's binding cannot be used ({failure}); install the binding and "
            "libfdb_c.so of your cluster's release, which must be 7.1 or later"
        )
    binding, library = (f"{int(each) // 100}.{int(each) // 10 % 10}" for each in versions.groups())
    if int(versions[2]) < API_VERSION:
        return f"libfdb_c.so is of FoundationDB {library}; upgrade it, and the cluster, to 7.1"
    return (
        f"FoundationDB's Python binding {binding} is newer than its library libfdb_c.so {library}; "
        f"run `pip install 'foundationdb=={library}.*'`"
    )


def read_coordinators(cluster_file: Path) -> str:
    try:
        with cluster_file.open("rb") as file:
            text = file.read(_MAX_CLUSTER_FILE_BYTES).decode(errors="replace")
    except OSError as error:
        raise SetupError(
            f"cannot read the cluster file {cluster_file} ({error.strerror}); "
            "name FoundationDB's, which is often /etc/foundationdb/fdb.cluster"
        ) from None
    if not (found := re.fullmatch(r"\w+:\w+@(.+)", re.sub(r"#.*|\s", "", text))):
        raise SetupError(
            f"{cluster_file} is not a cluster file; it must hold description:id@host:port"
        )
    return found[1]


class FoundationStore(RetryingStore):
    """For one event loop. A process that has opened one cannot use the binding after a fork."""

    def __init__(self, cluster_file: Path, prefix: bytes, where: str) -> None:
        super().__init__(Runtime(), where)
        self._prefix = prefix
        self._fdb = load_binding()
        self._coordinators = read_coordinators(cluster_file)
        try:
            self._database = self._fdb.open(os.fsencode(cluster_file))
        except self._fdb.FDBError as error:
            raise SetupError(
                f"cannot open {where} ({_describe(error)}); check the cluster file"
            ) from None

    def begin(self, timeout_seconds: float) -> Attempt:
        if self._database is None:
            raise RpcError(Code.UNAVAILABLE, f"the metadata store at {self._where} is closed")
        transaction = self._database.create_transaction()
        # With the cluster down a read would wait without end. The slack keeps the binding's timer
        # from firing first, which would leave time for an attempt that cannot succeed.
        seconds = max(timeout_seconds, 0) + _TIMEOUT_SLACK_SECONDS
        transaction.options.set_timeout(math.ceil(seconds * 1000))
        return _Attempt(self, transaction)

    async def close(self) -> None:
        self._database = None

    def _failure(self, error: Any) -> Exception:
        if error.code in _TOO_LARGE:
            return LimitError(_describe(error))
        if error.code == _TIMED_OUT:
            # Not retried: a commit that timed out may still land, after its retry and what follows.
            return RpcError(
                Code.UNAVAILABLE,
                f"the metadata store at {self._where} does not answer; check that FoundationDB "
                f"runs at {self._coordinators}, is configured, and is of libfdb_c.so's release",
            )
        # Among these is the commit of unknown result, which is reported once it can no longer land.
        if self._fdb.predicates.is_retryable(error):
            return RetryableError(_describe(error))
        return RpcError(
            Code.UNAVAILABLE,
            f"the metadata store at {self._where} failed ({_describe(error)}); "
            "check it with `fdbcli --exec status`",
        )


class _Attempt:
    __slots__ = ("_prefix", "_store", "_transaction")

    def __init__(self, store: FoundationStore, transaction: Any) -> None:
        self._store = store
        self._prefix = store._prefix
        self._transaction = transaction

    async def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        future = self._reader(snapshot).get(self._prefix + key)
        value: bytes | None = (await self._result(future)).value
        return value

    async def get_many(
        self, keys: Sequence[bytes], *, snapshot: bool = False
    ) -> list[bytes | None]:
        reader = self._reader(snapshot)
        futures = [reader.get(self._prefix + key) for key in keys]
        # The last is likely to be answered last, and then the others cost no wake-up.
        values = [(await self._result(future)).value for future in reversed(futures)]
        return values[::-1]

    async def range(
        self, begin: bytes, end: bytes, *, limit: int = MAX_RANGE_ROWS, snapshot: bool = False
    ) -> list[tuple[bytes, bytes]]:
        fdb, skipped = self._store._fdb, len(self._prefix)
        at = fdb.KeySelector.first_greater_or_equal
        low, high = self._prefix + begin, self._prefix + end
        rows: list[tuple[bytes, bytes]] = []
        while low < high and len(rows) < limit:
            # The public get_range has only an iterator that blocks.
            future = self._reader(snapshot)._get_range(
                at(low), at(high), limit - len(rows), fdb.StreamingMode.want_all, 1, False
            )
            batch, _, more = await self._result(future)
            rows += [(row.key[skipped:], row.value) for row in batch]
            if not (more and batch):
                break
            low = batch[-1].key + b"\0"
        return rows

    def set(self, key: bytes, value: bytes) -> None:
        self._transaction.set(self._prefix + key, value)

    def clear(self, key: bytes) -> None:
        self._transaction.clear(self._prefix + key)

    def clear_range(self, begin: bytes, end: bytes) -> None:
        self._transaction.clear_range(self._prefix + begin, self._prefix + end)

    def add(self, key: bytes, amount: int) -> None:
        self._transaction.add(self._prefix + key, encode_counter(amount))

    def max(self, key: bytes, least: int) -> None:
        self._transaction.max(self._prefix + key, encode_counter(least))

    async def commit(self) -> None:
        await self._result(self._transaction.commit())

    def release(self) -> None:
        self._transaction.cancel()

    def _reader(self, snapshot: bool) -> Any:
        return self._transaction.snapshot if snapshot else self._transaction

    async def _result(self, future: Any) -> Any:
        if not future.is_ready():
            loop = asyncio.get_running_loop()
            ready: asyncio.Future[None] = loop.create_future()

            def wake(_: object) -> None:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(settle, ready, None)

            future.on_ready(wake)
            await ready
        try:
            return future.wait()
        except self._store._fdb.FDBError as error:
            raise self._store._failure(error) from None


def _describe(error: Any) -> str:
    return f"{error.description.decode()}, code {error.code}"
