"""Connections to the server, and a bounded pool of them.

Statements go through psycopg's libpq layer. Its cursors answer a cancelled task by asking the
server to cancel too, and waiting for that; here the connection is just closed, so that a server
that has gone silent holds nobody past a deadline.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from emberfs.errors import RpcError, SetupError
from emberfs.kv.postgresql import schema
from emberfs.kv.retry import RetryableError
from emberfs.proto.common_pb2 import Code
from emberfs.runtime.tasks import settle

log = logging.getLogger(__name__)

OLDEST_SERVER = 12
_RECONNECT_SECONDS = 0.1
_DEFAULTS = {
    "application_name": "emberfs",
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
}
# A standby would answer reads with old data.
_REQUIRED = {"target_session_attrs": "read-write", "client_encoding": "UTF8"}
# libpq gives no code for a refused connection. In another language these are waited out instead.
_REFUSALS = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba.conf|permission denied for"
    "|not permitted to log in|invalid .* value"
)
_DISK_FULL = b"53100"


class Connection:
    """Runs one statement at a time, and is closed by any that fails or is cancelled."""

    def __init__(self, opened: psycopg.AsyncConnection[object], where: str) -> None:
        self.closed = False
        self.failed = False
        """By the server's or the network's fault, so that its siblings are in doubt too."""
        self._opened = opened
        self._libpq = opened.pgconn
        self._where = where
        self._reply_unread = False

    async def run(self, script: str) -> PGresult:
        """Its statements are one transaction. Returns the last one's result, as text."""
        return await self._exchange(lambda: self._libpq.send_query(script.encode()))

    async def call(self, prepared: bytes, *arguments: bytes) -> PGresult:
        """Arguments and result are binary."""
        formats = [pq.Format.BINARY] * len(arguments)
        return await self._exchange(
            lambda: self._libpq.send_query_prepared(prepared, arguments, formats, pq.Format.BINARY)
        )

    def end_snapshot(self) -> None:
        """Without waiting: the reply is read before the next statement."""
        try:
            self._libpq.send_query(b"COMMIT")
            self._libpq.flush()
            self._reply_unread = True
        except psycopg.Error:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._libpq.finish()

    async def _exchange(self, send: Callable[[], None]) -> PGresult:
        with self._closing_on_failure():
            if self._reply_unread:
                self._reply_unread = False
                await self._receive()
            send()
            return await self._receive()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failed = isinstance(error, Exception)
            self.close()
            if isinstance(error, psycopg.Error):
                raise RetryableError(_one_line(str(error))) from None
            raise

    async def _receive(self) -> PGresult:
        """Reads on to the end, since a commit can still fail after its statement's result."""
        loop, libpq = asyncio.get_running_loop(), self._libpq
        while libpq.flush():
            await self._ready(loop.add_writer, loop.remove_writer)
        results: list[PGresult] = []
        while True:
            while libpq.is_busy():
                await self._ready(loop.add_reader, loop.remove_reader)
                libpq.consume_input()
            if (result := libpq.get_result()) is None:
                return results[-1]
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._failure(result)
            results.append(result)

    async def _ready(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        socket = self._libpq.socket
        watch(socket, settle, ready, None)
        try:
            await ready
        finally:
            unwatch(socket)

    def _failure(self, result: PGresult) -> Exception:
        if result.error_field(pq.DiagnosticField.SQLSTATE) == _DISK_FULL:
            return RpcError(
                Code.NO_SPACE,
                f"the disk that holds the metadata at {self._where} is full; free space on it",
            )
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        return RetryableError(_one_line(message.decode(errors="replace")))


class Connector:
    def __init__(self, parameters: Mapping[str, str], where: str) -> None:
        self.failure: str | None = None
        """Why the last try failed, unless it succeeded."""
        self._conninfo = make_conninfo("", **{**_DEFAULTS, **parameters, **_REQUIRED})
        self._where = where
        self._failed_at = 0.0
        self._has_connected = False

    async def connect(self) -> Connection:
        """Being refused is a SetupError at first, and later an outage like any other."""
        now = asyncio.get_running_loop().time
        if self.failure and now() - self._failed_at < _RECONNECT_SECONDS:
            raise RetryableError(self.failure)
        try:
            connection = await self._open()
        except (psycopg.Error, RetryableError) as error:
            cause = _one_line(str(error))
            if not self._has_connected and _REFUSALS.search(cause):
                raise SetupError(
                    f"cannot use {self._where}: {cause}; check the engine's URL and password, and "
                    "that the database exists and the role may create a schema in it"
                ) from None
            self.failure, self._failed_at = cause, now()
            raise RetryableError(cause) from None
        self.failure, self._has_connected = None, True
        return connection

    async def _open(self) -> Connection:
        opened = await psycopg.AsyncConnection[object].connect(self._conninfo)
        connection = Connection(opened, self._where)
        try:
            if (release := opened.pgconn.server_version // 10000) < OLDEST_SERVER:
                raise SetupError(
                    f"{self._where} is PostgreSQL {release}; use {OLDEST_SERVER} or later"
                )
            await connection.run(schema.SETTINGS)
            # Tables that vanish later are being restored, and new ones would be in the way.
            if not self._has_connected:
                await connection.run(schema.CREATE)
            self._check(await connection.run(schema.DESCRIBE))
            await connection.run(schema.PREPARE)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check(self, description: PGresult) -> None:
        if (version := int(description.get_value(0, 0) or 0)) > schema.FORMAT:
            raise SetupError(
                f"the tables at {self._where} have format {version}, and this emberfs reads up to "
                f"{schema.FORMAT}; upgrade emberfs"
            )
        if description.get_value(0, 1) == b"off" and not self._has_connected:
            log.warning("%s has fsync off, so a power loss can destroy the metadata", self._where)


class Pool:
    def __init__(self, connector: Connector, size: int) -> None:
        self._connector = connector
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._closed = False

    async def take(self) -> Connection:
        await self._slots.acquire()
        try:
            return self._idle.pop() if self._idle else await self._connector.connect()
        except BaseException:
            self._slots.release()
            raise

    def give_back(self, connection: Connection) -> None:
        self._slots.release()
        if not connection.closed:
            self._idle.append(connection)
        # After a restart of the server, each idle connection would cost an attempt of its own.
        if connection.failed or self._closed:
            self._close_idle()

    def close(self) -> None:
        self._closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _one_line(message: str) -> str:
    first = message.strip().partition("\n")[0]
    return " ".join(first.removeprefix("connection failed: ").split())
