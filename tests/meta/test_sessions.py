import pytest

from emberfs.errors import RpcError
from emberfs.meta import sessions
from emberfs.meta.settings import MetaSettings
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Renewal
from tests.meta.harness import OvertakenStore, create, lstat, mkdir, unlink

SETTINGS = MetaSettings(session_seconds=30, grace_seconds=0)


@pytest.fixture
async def client(world):
    return await world.client(world.server(SETTINGS))


async def pass_time(world, seconds, renewing=()):
    for _ in range(seconds):
        world.clock.seconds += 1
        for server in world.servers:
            await server.tick()
        for client in renewing:
            await client.renew()


async def is_live(client):
    """Asks without renewing."""
    try:
        await client.results(mkdir("/"))
    except RpcError as error:
        assert error.code == Code.SESSION_EXPIRED
        return False
    return True


class UnwritableStore:
    def __init__(self, store):
        self._store = store
        self.broken = False

    def glance(self):
        return self._store.glance()

    async def transact(self, body, **options):
        async def checked(kv):
            outcome = await body(kv)
            if self.broken and kv.wrote:
                raise RpcError(Code.NO_SPACE, "the disk is full")
            return outcome

        return await self._store.transact(checked, **options)


async def test_session_ids_rise_across_servers(world, client):
    second = await world.client(world.server())
    await second.close()
    await world.settle(renewing=[])
    assert client.session < second.session < (await world.client()).session


async def test_a_silent_session_ends_after_its_lease_and_a_renewing_one_does_not(world, client):
    renewing = await world.client()
    await pass_time(world, 31, [renewing])
    assert await is_live(client)
    await pass_time(world, 2, [renewing])
    assert (await is_live(client), await is_live(renewing)) == (False, True)
    with pytest.raises(RpcError) as caught:
        await client.renew()
    assert caught.value.code == Code.SESSION_EXPIRED
    await client.do(lstat("/"))


async def test_a_renewal_that_lands_as_the_lease_runs_out_saves_the_session(world):
    store = OvertakenStore(world.store)
    client = await world.client(world.server(SETTINGS, store))
    await pass_time(world, 31)
    store.meanwhile = client.renew
    await pass_time(world, 2)
    assert await is_live(client)


async def test_a_repeated_renewal_also_extends_the_lease(world, client):
    for _ in range(3):
        await client.server.call(methods.RENEW_SESSION, Renewal(session=client.session, sequence=1))
        await pass_time(world, 20)
    assert await is_live(client)


async def test_a_server_with_a_shorter_lease_honours_the_one_granted(world, client):
    world.server(MetaSettings(session_seconds=10))
    await pass_time(world, 25)
    assert await is_live(client)


async def test_time_in_which_the_server_was_paused_does_not_count(world, client):
    await pass_time(world, 5)
    world.clock.seconds += 1000
    await pass_time(world, 5)
    assert await is_live(client)


async def test_time_in_which_the_store_took_no_commits_does_not_count(world):
    store = UnwritableStore(world.store)
    client = await world.client(world.server(SETTINGS, store))
    store.broken = True
    await pass_time(world, 100)
    store.broken = False
    await pass_time(world, 5)
    assert await is_live(client)


async def test_holds_count_until_the_chains_have_drained_the_fence(world, client):
    file = (await client.do(create("f"), unlink("f"))).id
    holder = await world.client()
    holder.held = [file]
    await holder.renew()
    world.manager.drained = False
    await pass_time(world, 40, [client])
    assert not await is_live(holder)
    fence = world.manager.fences[-1]
    assert (fence.live, fence.horizon) == ([client.session], holder.session + 1)
    assert world.chains.removed == []
    world.manager.drained = True
    await pass_time(world, 3, [client])
    assert world.chains.removed == [file]


async def test_closed_sessions_share_a_fence_and_leave_nothing_behind(world, client):
    before = await world.keys()
    for _ in range(5):
        other = await world.client()
        other.held = [7]
        await other.results(mkdir("/"))
        await other.renew()
        await other.results(mkdir("/"))
        await other.close()
        await other.close()
    await pass_time(world, 3)
    assert [list(fence.live) for fence in world.manager.fences] == [[client.session]]
    assert [key for key in await world.keys() if key != b"#fence"] == before
    await client.close()
    await pass_time(world, 1)
    assert world.manager.fences[1].version > world.manager.fences[0].version


async def test_sessions_and_holds_beyond_their_limits_are_refused(world, client, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 1)
    with pytest.raises(RpcError, match="limit of 1 clients"):
        await world.client()
    client.held = range(sessions.MAX_HELD)
    await client.renew()
    client.held = range(sessions.MAX_HELD + 1)
    with pytest.raises(RpcError, match="at most 500000 files"):
        await client.renew()
