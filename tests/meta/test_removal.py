import errno

import pytest

from emberfs.meta import removing
from emberfs.meta.settings import MetaSettings
from tests.meta.harness import (
    OvertakenStore,
    change,
    create,
    link,
    lstat,
    mkdir,
    publish,
    rename,
    reopen,
    rmtree,
    unlink,
)


@pytest.fixture
def lazily(monkeypatch):
    """Small trees go the way of large ones."""
    monkeypatch.setattr(removing, "EAGER_ENTRIES", 0)


async def test_unlinked_and_replaced_files_are_freed(world, client):
    a, b, _ = (result.inode.id for result in await client.results(*map(create, "abc")))
    await client.do(unlink("a"), rename("c", "b"))
    await world.settle()
    assert world.chains.removed == [a, b]
    assert await client.errno(lstat(a)) == errno.ESTALE


async def test_a_file_with_another_name_is_kept(world, client):
    await client.do(create("a"), link("a", "b"), unlink("a"))
    await world.settle()
    assert world.chains.removed == []


async def test_a_held_file_works_until_it_is_let_go(world, client):
    file = (await client.do(create("f"))).id
    reader = await world.client()
    reader.held = [*range(1000, 31000), file]
    await client.do(unlink("f"))
    await world.settle()
    inode = await reader.do(reopen(file), publish(file, 90), change(file, size=9), lstat(file))
    assert (inode.size, inode.links) == (9, 0)
    assert await reader.errno(link(file, "back")) == errno.ENOENT
    await world.settle()
    assert world.chains.removed == []
    reader.held = []
    await world.settle()
    assert world.chains.removed == [file]


async def test_nothing_is_freed_until_every_session_has_reported_a_later_round(world, client):
    quiet = await world.client()
    await client.do(create("f"), unlink("f"))
    await world.settle(renewing=[client])
    await quiet.renew()  # It learns of the new round only from this one's reply.
    await world.settle(renewing=[client])
    assert world.chains.removed == []
    await world.settle()
    assert len(world.chains.removed) == 1


async def test_an_unlink_belongs_to_the_round_in_which_it_commits(world, client):
    store = OvertakenStore(world.store)
    remover = await world.client(world.server(store=store))
    file = (await client.do(create("other"), unlink("other"), create("f"))).id

    async def report_a_new_round_then_open():
        await client.server.tick()
        await client.renew()
        await client.renew()
        await client.do(reopen("f"))

    store.meanwhile = report_a_new_round_then_open
    await remover.do(unlink("f"))
    await world.settle(renewing=[remover])
    assert world.chains.removed
    assert file not in world.chains.removed


async def test_a_late_renewal_does_not_drop_a_hold(world, client):
    file = (await client.do(create("f"), unlink("f"))).id
    client.held = [file]
    await world.settle()
    client.held, client.sequence = [], 1
    await client.renew()
    await world.settle(renewing=[])
    assert world.chains.removed == []


async def test_opening_an_unlinked_file_by_number_keeps_it_until_the_next_report(world, client):
    file = (await client.do(create("f"), unlink("f"))).id
    client.held = [file]
    child = await world.client()
    await world.settle()
    await child.do(reopen(file))
    client.held = []
    await world.settle(renewing=[client])
    assert world.chains.removed == []


async def test_the_grace_period_is_waited_out(world):
    client = await world.client(world.server(MetaSettings(grace_seconds=5)))
    await client.do(create("f"), unlink("f"))
    await world.settle()
    assert world.chains.removed == []
    world.clock.seconds += 5
    await world.settle()
    assert len(world.chains.removed) == 1


async def test_chunks_are_freed_once_their_chain_is_back(world, client):
    file = await client.do(create("f"), unlink("f"))
    world.chains.down = True
    await world.settle()
    world.chains.down = False
    await world.settle()
    assert world.chains.removed == [file.id]


async def test_a_large_tree_goes_in_one_commit_and_several_servers_leave_no_trace(world, client):
    await client.do(mkdir("outside"), create("outside/kept"))
    await client.renew()
    before = await world.keys()
    await client.do(*(mkdir(f"t/{n % 30}/{n}", parents=True) for n in range(300)))
    files = await client.results(*(create(f"t/{n % 2}/f{n}") for n in range(1500)))
    await client.do(*(link("outside/kept", f"t/{n}/link") for n in range(30)))
    commits = world.commits()
    await client.do(rmtree("t"))
    assert (world.commits(), await client.names("/")) == (commits + 1, ["outside"])
    world.server(), world.server()
    await world.settle()
    assert set(world.chains.removed) == {file.inode.id for file in files}
    assert (await client.do(lstat("outside/kept"))).links == 1
    assert [k for k in await world.keys() if k[:1] != b"f"] == [k for k in before if k[:1] != b"f"]


async def test_link_counts_outside_a_small_tree_are_exact_at_once(client):
    deep = "t/" * (removing.EAGER_ENTRIES - 1)
    await client.do(create("f"), mkdir(deep, parents=True), link("f", deep + "f"), rmtree("t"))
    assert (await client.do(lstat("f"))).links == 1


async def test_nothing_can_be_put_into_a_detached_tree(client, lazily):
    inner = (await client.do(create("f"), mkdir("t/a/b", parents=True))).id
    await client.do(create("t/a/b/old"), rmtree("t"))
    for operation in (
        create((inner, "new")),
        create((inner, "old")),
        mkdir((inner, "../new")),
        rename("f", (inner, "new")),
        link("f", (inner, "new")),
    ):
        assert await client.errno(operation) == errno.ENOENT
    assert await client.names(inner) == []
    assert (await client.do(lstat(inner))).links == 0


async def test_a_rename_into_a_tree_loses_to_its_removal_on_another_server(world, client, lazily):
    inner = (await client.do(create("f"), mkdir("t/a/b", parents=True))).id
    store = OvertakenStore(world.store)
    other = await world.client(world.server(store=store))
    store.meanwhile = lambda: client.do(rmtree("t"))
    assert await other.errno(rename("f", (inner, "f"))) == errno.ENOENT
    assert await client.names("/") == ["f"]


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(
    ("mode", "filled", "expected"),
    [
        (0o755, True, errno.EACCES),
        (0o733, True, errno.EACCES),
        (0o1777, True, errno.EPERM),
        (0o777, True, 0),
        (0o700, False, 0),
    ],
)
async def test_a_user_removes_only_a_tree_that_they_could_remove_by_hand(
    world, client, checked, mode, filled, expected
):
    user = await world.client(uid=1000, gid=1000, checked=checked)
    await user.do(mkdir("t/a", parents=True), create("t/mine"))
    await client.do(mkdir("t/a/roots", mode), *[create("t/a/roots/f")] * filled)
    assert await user.errno(rmtree("t")) == expected
    if expected:
        await client.do(lstat("t/mine"), lstat("t/a/roots/f"))
    else:
        assert await client.names("/") == []


@pytest.mark.parametrize("protected", [False, True])
async def test_a_users_tree_too_large_to_check_at_once_goes_in_parts(
    world, client, monkeypatch, protected
):
    monkeypatch.setattr(removing, "VETTED_PER_TRANSACTION", 7)
    user = await world.client(uid=1000, gid=1000)
    await user.do(*(mkdir(f"t/{n % 3}/{n}", parents=True) for n in range(240)))
    await client.do(mkdir("t/2/z", 0o1777))
    await user.do(*(create(f"t/2/z/{n}") for n in range(100)))
    if protected:
        await client.do(create("t/2/z/roots"))
        assert await user.errno(rmtree("t")) == errno.EPERM
        await world.settle()
        await client.do(lstat("t/2/z/roots"))
    else:
        await user.do(rmtree("t"))
        await world.settle()
        assert (len(world.chains.removed), await client.names("/")) == (100, [])
