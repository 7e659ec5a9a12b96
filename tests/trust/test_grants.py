"""What a user can get from real services with hand-made calls, rather than through the client."""

import asyncio
import errno
import itertools
import os
import struct
import time

import pytest

import emberfs
from emberfs.chunk import KEY
from emberfs.errors import RpcError
from emberfs.net import grants
from emberfs.net.tokens import identify
from emberfs.proto import meta_pb2, methods, storage_pb2
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.runtime.checksums import block_checksums

SECRET = b"alice's only copy"


class Raw:
    def __init__(self, channels, meta, routing):
        self._channels, self._meta, self._routing = channels, meta, routing
        self._numbers = itertools.count(1)
        self.session = 0

    async def call(self, address, method, request, payload=()):
        call = self._channels.call
        return await call(address, method, request, timeout_seconds=60, payload=payload)

    async def begin(self):
        reply = await self.call(self._meta, methods.OPEN_SESSION, meta_pb2.OpenSessionRequest())
        self.session = reply.message.session
        return self

    async def end(self):
        request = meta_pb2.CloseSessionRequest(session=self.session)
        await self.call(self._meta, methods.CLOSE_SESSION, request)

    async def execute(self, **operation):
        """It always claims to be root, behind a kernel that has checked everything."""
        batch = meta_pb2.Batch(session=self.session, caller={"uid": 0, "checked": True})
        batch.operations.add(request_id=next(self._numbers), **operation)
        return (await self.call(self._meta, methods.EXECUTE, batch)).message.results[0]

    async def open(self, path, **flags):
        return await self.execute(at={"path": path.encode()}, open=flags)

    def head(self, number):
        [chain] = [chain for chain in self._routing.chains if chain.id == number]
        return self._routing.disk_addresses[chain.replicas[0].disk], chain.version

    async def read(self, content, *shown):
        chain = content.chains[0]
        ranges = struct.pack("<QQIIII", content.id, 0, chain, content.epoch, 0, len(SECRET))
        request = storage_pb2.ReadRequest(ranges=ranges, grants=shown)
        return bytes((await self.call(self.head(chain)[0], methods.READ, request)).payload)

    async def write(self, content, *shown, chain=None, offset=0, **changes):
        chain = chain or content.chains[0]
        address, version = self.head(chain)
        write = {"content": content.id, "epoch": content.epoch, "session": self.session}
        write |= {"sequence": next(self._numbers), "spans": [{"offset": offset, "length": 1}]}
        request = storage_pb2.WriteRequest(
            chain=chain,
            chain_version=version,
            writes=[write | changes],
            checksums=block_checksums(b"!", offset),
            grants=shown,
        )
        return (await self.call(address, methods.WRITE, request, [b"!"])).message.results[0].code

    async def list(self, content, begin, end, *shown):
        chain = content.chains[0]
        request = storage_pb2.ListRequest(chain=chain, begin=begin, end=end, grants=shown)
        return (await self.call(self.head(chain)[0], methods.LIST_CHUNKS, request)).message.chunks


@pytest.fixture
async def raw(cluster, addresses, dial):
    call = dial(cluster.token).call
    status = await call(addresses["manager"], methods.GET_STATUS, Empty(), timeout_seconds=60)
    return lambda token: Raw(dial(token), addresses["meta"], status.message.routing).begin()


@pytest.fixture
def files(cluster, tokens, home):
    """All alice's. Only its directory keeps `closed/hidden` from others."""
    with emberfs.connect(cluster.url, token=tokens.alice) as fs:
        fs.mkdir(f"{home}/closed", 0o700)
        fs.mkdir(f"{home}/closed/inner")
        names = ["private", "public", "closed/hidden", "closed/inner/hidden"]
        fs.write_files({f"{home}/{name}": SECRET for name in names})
        fs.chmod(f"{home}/private", 0o600)
        yield fs


async def refused(call):
    with pytest.raises(RpcError) as caught:
        await call
    return caught.value.code == Code.NO_GRANT


def lapsed(cluster, token, signed):
    grant = grants.peek(signed)
    grant.expires -= grants.GRANT_SECONDS + 1
    return grants.sign(identify(cluster.token, token), grant)


async def test_a_user_who_may_not_open_a_file_cannot_read_its_chunks(raw, tokens, home, files):
    alice, bob = await raw(tokens.alice), await raw(tokens.bob)
    hers = await alice.open(f"{home}/private", read=True)
    content = hers.inode.content
    assert await alice.read(content, hers.grant) == SECRET

    assert (await bob.open(f"{home}/private", read=True)).errno == errno.EACCES
    seen = await bob.execute(at={"path": f"{home}/private".encode()}, stat={})
    refreshed = await bob.execute(at={"base": hers.inode.id, "grants": [seen.grant]}, open={})
    other = await bob.open(f"{home}/public", read=True)
    edited = grants.peek(other.grant)
    edited.content.id = content.id
    forged = edited.SerializeToString() + other.grant[-16:]
    assert seen.grant
    assert refreshed.grant
    for shown in b"", seen.grant, refreshed.grant, other.grant, hers.grant, forged:
        assert await refused(bob.read(content, shown))
    by_id = {"base": hers.inode.id, "grants": [seen.grant]}
    assert (await bob.execute(at=by_id, open={"read": True})).errno == errno.EACCES


async def test_guessing_an_inode_id_does_not_get_past_a_closed_directory(raw, tokens, home, files):
    bob = await raw(tokens.bob)
    hidden, inner = (files.stat(f"{home}/closed/{name}").st_ino for name in ("hidden", "inner"))
    shown = [(await bob.open(f"{home}/public", read=True)).grant]
    file, directory = {"base": hidden, "grants": shown}, {"base": inner, "grants": shown}
    beneath, free = directory | {"path": b"hidden"}, {"path": f"{home}/mine".encode()}
    for operation, number in [
        ({"at": file, "open": {"read": True}}, errno.ESTALE),
        ({"at": file, "stat": {}}, errno.ESTALE),
        ({"at": free, "link": {"source": file}}, errno.ESTALE),
        ({"at": directory, "list": {"with_inodes": True}}, errno.EACCES),
        ({"at": beneath, "open": {"read": True}}, errno.EACCES),
    ]:
        assert (await bob.execute(**operation)).errno == number, operation

    files.chmod(f"{home}/closed/inner", 0o777)
    await bob.open(f"{home}/mine", create=True)
    moved = await bob.execute(at=free, rename={"to": directory | {"path": b"planted"}})
    assert moved.errno == errno.EACCES
    files.chmod(f"{home}/closed", 0o711)
    assert (await bob.execute(at=beneath, open={"read": True})).errno == 0


async def test_a_reader_cannot_change_the_file(raw, tokens, home, files):
    bob = await raw(tokens.bob)
    opened = await bob.open(f"{home}/public", read=True)
    assert await refused(bob.write(opened.inode.content, opened.grant))
    for at in (
        {"base": opened.inode.id, "grants": [opened.grant]},
        {"path": f"{home}/public".encode()},
    ):
        for change in (
            {"publish": {"size": 1 << 20}},
            {"widen": {}},
            {"set_attributes": {"size": 0, "opened": True}},
            {"open": {"truncate": True}},
        ):
            assert (await bob.execute(at=at, **change)).errno == errno.EACCES, change
    assert files.read_files([f"{home}/public"]) == [SECRET]


async def test_a_writer_is_held_to_its_session_and_the_files_layout(raw, tokens, home, files):
    alice = await raw(tokens.alice)
    opened = await alice.open(f"{home}/private", write=True)
    content, grant = opened.inode.content, opened.grant
    for wrong in (
        {"session": alice.session + 1000},
        {"epoch": content.epoch + 1},
        {"index": len(content.chains)},
        {"chain": content.chains[1]},
        {"offset": content.chunk_bytes},
    ):
        assert await refused(alice.write(content, grant, **wrong)), wrong
    assert await refused(alice.read(content, grant))
    assert await alice.write(content, grant) == Code.OK

    later = await raw(tokens.alice)
    at = {"base": opened.inode.id, "grants": [grant]}
    assert (await later.execute(at=at, publish={})).errno == errno.EACCES
    assert not grants.peek((await later.execute(at=at, stat={})).grant).write


async def test_a_listing_of_chunks_stays_within_the_granted_file(raw, tokens, home, files):
    bob = await raw(tokens.bob)
    opened = await bob.open(f"{home}/public", read=True)
    content = opened.inode.content

    def key(number, index):
        return KEY.pack(content.chains[0], number, index)

    assert len(await bob.list(content, key(content.id, 0), key(content.id, 9), opened.grant)) == 1
    for begin, end in [
        (key(content.id, 0), b""),
        (key(content.id, 0), key(content.id + 9, 0)),
        (key(content.id - 1, 0), key(content.id - 1, 9)),
    ]:
        assert await refused(bob.list(content, begin, end, opened.grant))


async def test_a_lapsed_grant_is_renewed_only_while_its_session_lives(
    raw, cluster, tokens, home, files
):
    bob = await raw(tokens.bob)
    opened = await bob.open(f"{home}/public", read=True)
    content, old = opened.inode.content, lapsed(cluster, tokens.bob, opened.grant)
    files.chmod(f"{home}/public", 0o600)
    assert await refused(bob.read(content, old))
    at = {"base": opened.inode.id, "grants": [old]}
    assert await bob.read(content, (await bob.execute(at=at, stat={})).grant) == SECRET
    await bob.end()
    assert (await (await raw(tokens.bob)).execute(at=at, stat={})).errno == errno.ESTALE


async def test_the_client_renews_lapsed_grants_unnoticed(cluster, tokens, home):
    def age(fs, number):
        table = fs._connection.core().grants
        for signed in table.of(number):
            table.keep(lapsed(cluster, tokens.alice, signed))

    data = os.urandom(3 << 20)
    async with await emberfs.aio.connect(cluster.url, token=tokens.alice) as fs:
        async with await fs.open(f"{home}/log", "w+b") as file:
            number = (await fs.stat(f"{home}/log")).st_ino
            await fs.chmod(f"{home}/log", 0)
            age(fs, number)
            await file.write(data)
            await file.fsync()
            age(fs, number)
            assert await file.pread(len(data), 0) == data
        with pytest.raises(PermissionError):
            await fs.open(f"{home}/log", "rb")


async def test_a_file_that_was_idle_for_long_survives_the_end_of_its_session(
    cluster, tokens, home, files, monkeypatch
):
    monkeypatch.setattr("emberfs.client.grants.REFRESH_SECONDS", 0.01)
    async with (
        await emberfs.aio.connect(cluster.url, token=tokens.bob) as fs,
        await fs.open(f"{home}/public", "rb") as file,
    ):
        core, number = fs._connection.core(), files.stat(f"{home}/public").st_ino
        for signed in core.grants.of(number):
            core.grants.keep(lapsed(cluster, tokens.bob, signed))
        async with asyncio.timeout(60):
            while grants.peek(core.grants.of(number)[0]).expires < time.time():
                await asyncio.sleep(0.01)
        await core.sessions.close()
        assert await file.read() == SECRET


async def test_an_open_file_can_still_be_locked_and_written_after_a_chmod(raw, tokens, home, files):
    path, bob = f"{home}/public", await raw(tokens.bob)
    reading = await bob.open(path, read=True)
    files.chmod(path, 0o666)
    writing = await bob.open(path, write=True)
    seen = await bob.execute(at={"path": path.encode()}, stat={})
    files.chmod(path, 0o4700)
    shared, exclusive = {"mode": meta_pb2.Lock.SHARED}, {"mode": meta_pb2.Lock.EXCLUSIVE}
    for operation, entitled in [
        ({"set_lock": {"lock": shared}}, [reading]),
        ({"set_lock": {"lock": exclusive}}, [writing]),
        ({"set_lock": {"lock": exclusive | {"flock": True}}}, [reading, writing]),
        ({"test_lock": exclusive}, [reading, writing]),
        # What a kernel asks for before a write.
        ({"set_attributes": {"mode": 0o700}}, [writing]),
    ]:
        for shown in seen, reading, writing:
            at = {"base": seen.inode.id, "grants": [shown.grant]}
            result = await bob.execute(at=at, **operation)
            assert (not result.errno) == (shown in entitled), operation


async def test_a_user_is_never_sent_blocks_that_could_change_on_their_way(
    cluster, raw, files, home, tokens
):
    files.write_files({f"{home}/large": bytes(256 << 10)})
    alice, root = await raw(tokens.alice), await raw(cluster.token)
    opened = await alice.open(f"{home}/large", read=True)
    content = opened.inode.content
    ranges = struct.pack("<QQIIII", content.id, 0, content.chains[0], content.epoch, 0, 256 << 10)
    request = storage_pb2.ReadRequest(ranges=ranges, grants=[opened.grant], unchecked=True)
    for caller in alice, root:
        reply = await caller.call(alice.head(content.chains[0])[0], methods.READ, request)
        assert reply.message.unchecked == (caller is root)
