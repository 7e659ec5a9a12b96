"""What the file system underneath can do to a disk."""

import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import pytest

from emberfs.errors import RpcError, SetupError
from emberfs.kv.lmdb_files import HEADROOM_BYTES
from emberfs.runtime import Runtime
from emberfs.storage.heartbeat import Heartbeat
from emberfs.storage.local_disk import LocalDisk
from emberfs.storage.node import Node
from tests.support.engine import open_chunks, running

KEYS = [b"key %4d" % number for number in range(200)]


async def fill_index(disk):
    await disk.commit({key: bytes(100) for key in KEYS})
    disk._save({})


def spoil_a_page(directory):
    """Returns where it was."""
    with (directory / "index").open("r+b") as file:
        offset = file.read().index(KEYS[110] + bytes(100)) // 4096 * 4096
        os.pwrite(file.fileno(), bytes(4096), offset)
    return offset


async def test_a_broken_index_sends_readers_elsewhere_and_ends_the_service(tmp_path):
    with closing(LocalDisk(tmp_path, None)) as disk:
        await fill_index(disk)
        disk.check()
        spoil_a_page(tmp_path)
        with pytest.raises(RpcError) as caught:
            disk.get_many(KEYS)
        assert caught.value.transient
        with pytest.raises(SetupError, match=r"is damaged .* empty the directory"):
            disk.check()


@pytest.mark.parametrize("cut", [False, True], ids=["zeroed", "cut"])
async def test_an_index_that_would_crash_the_process_is_refused_with_a_remedy(tmp_path, cut):
    with closing(LocalDisk(tmp_path, None)) as disk:
        await fill_index(disk)
    offset = spoil_a_page(tmp_path)
    if cut:
        os.truncate(tmp_path / "index", offset)
    with pytest.raises(SetupError, match="empty the directory"):
        LocalDisk(tmp_path, None)


@pytest.mark.parametrize("name", ["index", "journal", "data-0"])
async def test_nothing_is_committed_to_a_deleted_file(tmp_path, name):
    with closing(LocalDisk(tmp_path, None)) as disk:
        (tmp_path / name).unlink()
        with pytest.raises(SetupError, match="deleted while it was in use"):
            await fill_index(disk)


async def test_the_index_has_room_for_deletes_set_aside(tmp_path):
    with closing(LocalDisk(tmp_path, None)) as disk:
        await fill_index(disk)
    assert (tmp_path / "index").stat().st_blocks * 512 >= HEADROOM_BYTES


async def test_disks_side_by_side_do_not_promise_the_same_free_space(tmp_path, monkeypatch):
    host = SimpleNamespace(f_frsize=4096, f_blocks=8000, f_bavail=4000)
    monkeypatch.setattr(os, "statvfs", lambda _: host)
    LocalDisk(tmp_path / "stopped", None).close()
    disks = [LocalDisk(tmp_path / name, None) for name in ("a", "b", "c", "apart/d")]
    assert [disk.spare_blocks() for disk in disks] == [1000, 1000, 1000, 3000]

    async with running(disks[0]) as chunks:
        writing = asyncio.create_task(chunks.write(1, 0, bytes(100 * 4096)))
        await asyncio.sleep(0)
        assert chunks.engine.space.writable_blocks() == 900
        await writing
    for disk in disks:
        disk.close()


async def test_news_that_comes_during_a_heartbeat_brings_on_the_next(tmp_path, monkeypatch):
    beats = asyncio.Queue()

    async def beat(_):
        node.news.notify()
        beats.put_nowait(None)
        return 3600

    monkeypatch.setattr(Heartbeat, "_beat", beat)
    async with open_chunks(tmp_path) as chunks, asyncio.timeout(60):
        node = Node(Runtime(), chunks.engine, None)
        beating = asyncio.create_task(Heartbeat(node, {}, None, None).run())
        await beats.get()
        await beats.get()
        beating.cancel()
