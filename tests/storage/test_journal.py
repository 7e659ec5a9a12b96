"""What a disk has after a power cut, when its last commits are only in the journal."""

import asyncio
import errno
import itertools
import os
import random
import shutil
from contextlib import closing

import pytest

from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import SetupError
from emberfs.storage import journal, local_disk
from emberfs.storage.disk import DiskFullError
from emberfs.storage.index import Index
from emberfs.storage.local_disk import JOURNALED_BYTES, MARKER, LocalDisk

LARGE_BLOCKS = JOURNALED_BYTES // BLOCK_BYTES + 1


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(local_disk, "IDLE_SECONDS", 3600)
    monkeypatch.setattr(local_disk, "crashes_its_reader", lambda _: False)
    monkeypatch.setattr(journal, "JOURNAL_BYTES", 64 * BLOCK_BYTES)
    with closing(LocalDisk(tmp_path / "disk", None)) as disk:
        yield disk


@pytest.fixture
def cut_power(tmp_path, monkeypatch, disk):
    """Returns a copy of the directory, whose data file is as it was at its last sync."""
    data, synced, sync, numbers = tmp_path / "disk/data-0", [b""], os.fdatasync, itertools.count()

    def sync_and_remember(file):
        sync(file)
        if os.path.samestat(os.fstat(file), data.stat()):
            synced[0] = data.read_bytes()

    def cut():
        copy = shutil.copytree(tmp_path / "disk", tmp_path / f"copy-{next(numbers)}")
        (copy / "data-0").write_bytes(synced[0])
        return copy

    monkeypatch.setattr(os, "fdatasync", sync_and_remember)
    return cut


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


async def test_every_commit_survives_with_its_blocks(disk, cut_power):
    rng, entries, blocks = random.Random(5), {}, bytearray()
    keys = [bytes([number]) for number in range(30)]
    for step in range(120):
        changes = {key: rng.choice([None, b"", rng.randbytes(99)]) for key in rng.sample(keys, 4)}
        if step % 50 == 49:
            changes[keys[0]] = bytes(journal.JOURNAL_BYTES)
        place, count = rng.randrange(8), rng.choice([1, 1, 3, 9, LARGE_BLOCKS])
        data = rng.randbytes(count * BLOCK_BYTES)
        await disk.commit(changes, [(place, [data[:5], data[5:]])])
        entries |= changes
        blocks = blocks.ljust(place * BLOCK_BYTES, b"\0")
        blocks[place * BLOCK_BYTES : place * BLOCK_BYTES + len(data)] = data
        rows = sorted(row for row in entries.items() if row[1] is not None)
        assert disk.get_many(keys) == list(map(entries.get, keys))
        assert disk.scan(b"\5", b"\x19", 6) == [r for r in rows if b"\5" <= r[0] < b"\x19"][:6]
        if step % 4 == 3:
            with closing(LocalDisk(copy := cut_power(), None)) as recovered:
                assert recovered.scan(b"\0", b"\xff", 99) == rows
                assert (copy / "data-0").read_bytes() == blocks


async def test_a_torn_last_record_is_dropped_and_an_earlier_bad_one_is_refused(disk, cut_power):
    for value in b"1", b"2", b"3":
        await disk.commit({b"key": value})
    flip((torn := cut_power()) / "journal", 2 * BLOCK_BYTES + 30)
    with closing(LocalDisk(torn, None)) as recovered:
        assert recovered.get_many([b"key"]) == [b"2"]
    flip((rotted := cut_power()) / "journal", 30)
    ((missing := cut_power()) / "journal").unlink()
    for directory in rotted, missing, missing:
        with pytest.raises(SetupError, match=r"the journal .* is damaged"):
            LocalDisk(directory, None)


async def test_the_journal_of_a_lost_index_is_not_replayed(disk, cut_power):
    await disk.commit({b"key": b"value"})
    ((copy := cut_power()) / "index").unlink()
    with closing(LocalDisk(copy, None)) as recovered:
        assert recovered.get_many([b"key"]) == [None]


async def test_a_replay_does_not_hide_that_a_data_file_was_lost(disk, cut_power):
    await disk.commit({b"key": bytes(journal.JOURNAL_BYTES)}, [(0, [bytes(BLOCK_BYTES)])])
    await disk.commit({}, [(1, [bytes(BLOCK_BYTES)])])
    ((copy := cut_power()) / "data-0").unlink()
    with closing(LocalDisk(copy, None)) as recovered:
        assert not recovered.reaches(1)


async def test_a_failed_sync_leaves_the_journal_for_the_next_start(disk, cut_power, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "the device failed")

    await disk.commit({}, [(0, [b"a" * BLOCK_BYTES])])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", fail)
        disk._save_quietly()
    disk._save_quietly(last=True)
    for next_use in disk.commit({}), asyncio.to_thread(disk.check):
        with pytest.raises(OSError, match="the device failed"):
            await next_use
    with closing(LocalDisk(copy := cut_power(), None)):
        assert (copy / "data-0").read_bytes() == b"a" * BLOCK_BYTES


async def test_a_disk_whose_index_has_no_room_starts_and_deletes(disk, cut_power, monkeypatch):
    def refuse(*_):
        raise DiskFullError

    await disk.commit({b"old": b"1", b"kept": b"2"})
    with monkeypatch.context() as patch:
        patch.setattr(Index, "save", refuse)
        with closing(LocalDisk(copy := cut_power(), None)) as full:
            await full.commit({b"old": None})
    with closing(LocalDisk(copy, None)) as recovered:
        assert recovered.get_many([b"old", b"kept"]) == [None, b"2"]


async def test_deletes_go_on_when_the_index_has_only_its_headroom(disk, monkeypatch):
    save, figures = Index.save, list(os.statvfs("/"))

    def save_few(index, entries):
        if len(index._recent.entries) > 8:
            raise DiskFullError
        save(index, entries)

    keys = [bytes([number]) for number in range(80)]
    await disk.commit(dict.fromkeys(keys, bytes(BLOCK_BYTES)))
    figures[4] = 0  # Available blocks.
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result(figures))
    monkeypatch.setattr(Index, "save", save_few)
    assert not disk.spare_blocks()
    for key in keys:
        await disk.commit({key: None})
    assert not disk.scan(b"\0", b"\xff", 99)


def test_a_release_that_knows_no_journal_is_kept_out(tmp_path):
    (tmp_path / MARKER).write_text("format 1\n")
    LocalDisk(tmp_path, None).close()
    assert (tmp_path / MARKER).read_text() == "format 2\n"
