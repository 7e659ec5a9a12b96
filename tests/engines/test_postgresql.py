"""What is particular to PostgreSQL: its schema, its roles, and connections that fail."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from emberfs.errors import RpcError, SetupError
from emberfs.kv.postgresql.store import MAX_SNAPSHOTS
from emberfs.proto.common_pb2 import Code
from tests.kv.test_conformance import everything, put
from tests.support.cluster import wait_until
from tests.support.databases import PASSWORD, open_store

pytestmark = pytest.mark.engines


@pytest.fixture
def server(postgresql_server):
    return postgresql_server


@pytest.fixture
def fresh(server, prefix):
    """The name of a new database."""
    server.sql(f"CREATE DATABASE {(name := prefix.replace('-', '_'))}")
    return name


@asynccontextmanager
async def opened(url):
    store = open_store(url)
    try:
        yield store
    finally:
        await store.close()


class Relay:
    """Cuts off the client that sends `marker`, and passes that message on when it is told to."""

    def __init__(self, port, marker):
        self.proceed, self.answered = asyncio.Event(), asyncio.Event()
        self._port, self._marker = port, marker

    async def serve(self, reader, writer):
        replies, upstream = await asyncio.open_connection("127.0.0.1", self._port)
        back = asyncio.create_task(self._copy(replies, writer))
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if self._marker and self._marker in data:
                    self._marker = None
                    back.cancel()
                    writer.close()
                    await self.proceed.wait()
                    upstream.write(data)
                    await replies.readuntil(b"Z\0\0\0\5I")  # ReadyForQuery
                    self.answered.set()
                    break
                upstream.write(data)
        back.cancel()
        upstream.close()
        writer.close()

    async def _copy(self, reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def test_a_commit_that_arrives_after_its_retry_does_not_undo_a_later_one(server, prefix):
    relay = Relay(server.port, b"delayed")
    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as listener:
        url = server.url(prefix, port=listener.sockets[0].getsockname()[1])
        async with opened(url) as store:
            await put(store, b"a", value=b"delayed")
            await put(store, b"a", value=b"later")
            async with opened(server.url(prefix)) as other:
                await put(other, b"b")
                relay.proceed.set()
                await relay.answered.wait()
                assert await everything(other) == {b"a": b"later", b"b": b"old"}


async def test_a_lost_commit_cannot_land_after_a_retry_that_wrote_nothing(server, prefix):
    relay = Relay(server.port, b"delayed")
    values = [b"delayed"]

    async def changes_its_mind(kv):
        if await kv.get(b"a") is None and values:
            kv.set(b"a", values.pop())

    async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as listener:
        url = server.url(prefix, port=listener.sockets[0].getsockname()[1])
        async with opened(url) as store:
            await store.transact(changes_its_mind, timeout_seconds=120)
            relay.proceed.set()
            await relay.answered.wait()
            assert await everything(store) == {}


async def test_servers_that_start_at_once_make_one_schema(server, fresh):
    stores = [open_store(server.url(database=fresh)) for _ in range(6)]
    # Not through `transact`, whose retries would hide a clash.
    attempts = [store.begin(60) for store in stores]
    assert await asyncio.gather(*(attempt.get(b"a") for attempt in attempts)) == [None] * 6
    for attempt, store in zip(attempts, stores, strict=True):
        attempt.release()
        await store.close()


async def test_commits_from_several_processes_take_turns(server, prefix):
    stores = [open_store(server.url(prefix)) for _ in range(4)]

    async def append(kv):
        kv.set(b"a", (await kv.get(b"a") or b"") + b"x")

    async def repeat(store):
        for _ in range(25):
            await store.transact(append, timeout_seconds=120)

    await asyncio.gather(*map(repeat, stores))
    assert await everything(stores[0]) == {b"a": b"x" * 100}
    for store in stores:
        await store.close()


async def test_connections_are_bounded_and_left_idle(server, fresh):
    async def body(kv):
        kv.set(b"b", await kv.get(b"a") or b"")

    def states():
        query = "SELECT state FROM pg_stat_activity WHERE datname = %s AND application_name = %s"
        return [state for (state,) in server.sql(query, fresh, "emberfs")]

    async with opened(server.url(database=fresh)) as store:
        await asyncio.gather(*(store.transact(body, timeout_seconds=120) for _ in range(100)))
        wait_until(lambda: set(states()) == {"idle"}, "no snapshot is held")
        assert len(states()) == MAX_SNAPSHOTS + 1
    wait_until(lambda: not states(), "all are closed")


async def refusal(url):
    async with opened(url) as store:
        with pytest.raises(SetupError) as caught:
            await everything(store)
    assert "hunter" not in str(caught.value)
    return str(caught.value)


async def test_what_waiting_cannot_mend_is_refused_at_once(server, fresh):
    assert "authentication failed" in await refusal(server.url().replace("hunter2", "hunter3"))
    assert '"absent" does not exist' in await refusal(server.url(database="absent"))
    async with opened(server.url(database=fresh)) as store:
        await put(store, b"a")
    server.sql("UPDATE emberfs.format SET version = 2", database=fresh)
    assert "upgrade emberfs" in await refusal(server.url(database=fresh))


async def test_a_role_needs_only_a_schema_of_its_own(server, fresh):
    server.sql(f"CREATE ROLE {fresh} LOGIN PASSWORD '{PASSWORD}'")
    url = server.url(database=fresh, user=fresh)
    assert "permission denied" in await refusal(url)
    server.sql(f"CREATE SCHEMA emberfs AUTHORIZATION {fresh}", database=fresh)
    async with opened(url) as store:
        await put(store, b"a")
        assert await everything(store) == {b"a": b"old"}


async def test_tables_that_vanish_are_awaited_and_not_made_again(server, fresh):
    async with opened(server.url(database=fresh)) as store:
        await put(store, b"a")
        server.sql("ALTER SCHEMA emberfs RENAME TO aside", database=fresh)
        with pytest.raises(RpcError):
            await store.transact(lambda kv: kv.get(b"a"), timeout_seconds=0.5)
        server.sql("ALTER SCHEMA aside RENAME TO emberfs", database=fresh)
        assert await everything(store) == {b"a": b"old"}


async def test_a_full_disk_is_reported_as_such(server, fresh):
    async with opened(server.url(database=fresh)) as store:
        await put(store, b"a")
        server.sql(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql "
            "AS 'BEGIN RAISE disk_full; END'; "
            "CREATE CONSTRAINT TRIGGER late AFTER INSERT ON emberfs.kv INITIALLY DEFERRED "
            "FOR EACH ROW EXECUTE FUNCTION fail()",
            database=fresh,
        )
        with pytest.raises(RpcError, match="is full") as caught:
            await put(store, b"b")
        assert caught.value.code == Code.NO_SPACE
        assert await everything(store) == {b"a": b"old"}
