"""What a server remembers, within a batch and between batches, never changes an answer."""

import errno
import stat

import pytest

from emberfs.errors import RpcError
from emberfs.kv import closure
from emberfs.meta import executor
from emberfs.proto import meta_pb2 as meta
from emberfs.proto.common_pb2 import Empty
from tests.meta.harness import change, create, lstat, mkdir, op, rename, rmtree, unlink


def symlink(where, target):
    return op(where, make=meta.Make(mode=stat.S_IFLNK, target=target))


async def errnos(client, *operations):
    return [result.errno for result in await client.results(*operations)]


async def test_a_repeated_stat_sees_what_another_server_has_changed(world, client):
    other = await world.client(world.server())
    await other.do(mkdir("d"), create("d/f"))
    ask = meta.Batch(operations=[lstat("d"), lstat("d/f")])
    assert await client.send(ask) == await client.send(ask)

    await other.do(mkdir("d/sub"), unlink("d/f"))
    directory, file = await client.send(ask)
    assert (directory.inode.links, file.errno) == (3, errno.ENOENT)


async def test_a_repeated_stat_shows_a_layout_that_follows_the_chains(world, client):
    ask = meta.Batch(operations=[lstat("/")])
    assert (await client.send(ask))[0].inode.layout.replicas == 0
    await client.server.service._placement.refresh()
    assert (await client.send(ask))[0].inode.layout.replicas == 3


async def test_one_callers_path_is_not_open_to_another(world):
    owner, stranger = await world.client(uid=7), await world.client(uid=8)
    await owner.do(mkdir("d", 0o700), mkdir("d/sub"), create("d/sub/f"))
    asked = [lstat("d/sub"), lstat("d/sub/f")]
    for caller, expected in (owner, 0), (stranger, errno.EACCES):
        results = await caller.send(meta.Batch(caller=caller.caller, operations=asked))
        assert [result.errno for result in results] == [expected] * 2


@pytest.mark.parametrize(
    ("changing", "expected"),
    [
        (rename("d", "moved"), errno.ENOENT),
        (rmtree("d"), errno.ENOENT),
        (change("d", mode=0o600), errno.EACCES),
    ],
)
async def test_a_path_is_walked_again_after_a_change_in_the_same_batch(world, changing, expected):
    client = await world.client(uid=7)
    await client.do(mkdir("d"), mkdir("d/sub"))
    assert await errnos(client, create("d/sub/a"), changing, create("d/sub/b")) == [0, 0, expected]


async def test_a_link_that_is_removed_in_the_same_batch_leads_nowhere(client):
    await client.do(mkdir("d"), symlink("link", b"d"))
    found = await errnos(client, create("link/a"), unlink("link"), create("link/b"))
    assert found == [0, 0, errno.ENOENT]


async def test_a_closed_store_answers_no_stat(world, client):
    await client.do(lstat("/"))

    async def close(kv):
        kv.set(closure.KEY, b"")

    await world.store.transact(close)
    with pytest.raises(RpcError, match="retired"):
        await client.do(lstat("/"))


async def test_what_is_remembered_is_bounded(client, monkeypatch):
    monkeypatch.setattr(executor, "MAX_KNOWN", 20)
    await client.do(*(mkdir(f"d{n}") for n in range(100)))
    for n in range(100):
        await client.do(lstat(f"d{n}"))
    known = client.server.service._executor._known
    assert known is None or known.tree.remembered + len(known.directories) < 30


async def test_a_file_beside_the_last_shares_its_chains_only_under_the_same_layout(client):
    narrow = op("d", set_layout=meta.SetLayout(layout=meta.Layout(stripe=2)))
    await client.do(mkdir("d"), narrow)
    names = "first", "second", "d/third"
    first, second, third = await client.results(*(create(n, beside_last=True) for n in names))
    assert second.inode.content.chains == first.inode.content.chains
    assert second.inode.content.id == second.inode.id != first.inode.id
    assert (len(first.inode.content.chains), len(third.inode.content.chains)) == (16, 2)


async def test_a_directorys_time_follows_each_change_in_a_batch(client):
    await client.do(mkdir("d"))
    past = change("d", mtime=meta.Time(seconds=5))
    last = await client.do(create("d/a"), past, create("d/b"))
    assert (await client.do(lstat("d"))).mtime == last.mtime


async def test_the_count_of_inodes_includes_those_of_its_own_batch(client):
    count = op("", count_inodes=Empty())
    await client.do(create("warm"))
    results = await client.results(create("a"), count, create("b"))
    assert (results[1].inodes, (await client.results(count))[0].inodes) == (3, 4)
