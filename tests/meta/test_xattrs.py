import stat
from errno import E2BIG, EACCES, EEXIST, EINVAL, ENODATA, ENOSPC, EOPNOTSUPP, EPERM, ERANGE

import pytest

from emberfs.proto import meta_pb2 as meta
from emberfs.proto.common_pb2 import Empty
from tests.meta.harness import create, mkdir, op, unlink


def put(where, name=b"user.a", value=b"1", **flags):
    return op(where, set_xattr=meta.SetXattr(name=name, value=value, **flags))


def get(where, name=b"user.a"):
    return op(where, get_xattr=meta.GetXattr(name=name))


@pytest.fixture(autouse=True)
async def file(client):
    await client.do(create("/file"))


async def test_errors_and_rights_are_linuxs(world, client):
    link = op("/link", make=meta.Make(mode=stat.S_IFLNK, target=b"file"))
    await client.do(link, create("/secret", 0o600), mkdir("/open", 0o777), mkdir("/tmp", 0o1777))
    await client.do(put("/file"), put("/secret"))
    stranger = await world.client(uid=7, gid=7)
    for caller, operation, expected in [
        (client, put("/file", create=True), EEXIST),
        (client, put("/file", b"user.b", replace=True), ENODATA),
        (client, put("/file", b"user.b", None), ENODATA),
        (client, put("/file", b""), ERANGE),
        (client, put("/file", b"user." + b"x" * 251), ERANGE),
        (client, put("/file", b"user." + b"x" * 250, bytes(65536)), 0),
        (client, put("/file", b"user."), EINVAL),
        (client, put("/file", value=bytes(65537)), E2BIG),
        (client, put("/file", b"trusted.a"), EOPNOTSUPP),
        (client, put("/link"), EPERM),
        (client, get("/link"), ENODATA),
        (client, put("/link", follow=True), 0),
        (stranger, get("/file"), 0),
        (stranger, put("/file"), EACCES),
        (stranger, put("/file", value=None), EACCES),
        (stranger, get("/secret"), EACCES),
        (stranger, op("/secret", list_xattrs=meta.ListXattrs()), 0),
        (stranger, put("/open"), 0),
        (stranger, put("/tmp"), EPERM),
    ]:
        assert await caller.errno(operation) == expected, operation


@pytest.mark.parametrize(("name_bytes", "value_bytes", "room"), [(10, 65536, 15), (255, 0, 256)])
async def test_a_file_has_only_so_much_room(client, name_bytes, value_bytes, room):
    names = [b"user.%0*d" % (name_bytes - 5, number) for number in range(room + 1)]
    results = await client.results(*(put("/file", name, bytes(value_bytes)) for name in names))
    assert [result.errno for result in results] == [0] * room + [ENOSPC]
    await client.do(put("/file", names[0], None), put("/file", names[-1], bytes(value_bytes)))
    (listed,) = await client.results(op("/file", list_xattrs=meta.ListXattrs()))
    assert listed.names == names[1:]


async def test_a_batch_of_large_values_is_split_over_transactions(client):
    files = [f"/{number}" for number in range(200)]
    await client.do(*map(create, files), *(put(each, value=bytes(65536)) for each in files))


async def test_attributes_and_the_count_go_with_the_inode(world, client):
    async def inodes():
        return (await client.results(op("/", count_inodes=Empty())))[0].inodes

    await client.do(put("/file"), unlink("/file"))
    assert await inodes() == 2
    await world.settle()
    assert await inodes() == 1
    assert [key for key in await world.keys() if key[:1] == b"a"] == []
