import asyncio
import os
import random
import signal
import subprocess
import sys

import pytest

from emberfs.chunk import BLOCK_BYTES, KEY, Outcome
from emberfs.errors import InvariantError, SetupError
from emberfs.runtime.buffers import allocate
from emberfs.runtime.checksums import block_checksums
from emberfs.storage.allocator import Allocator
from emberfs.storage.commits import COMMITS_KEY
from emberfs.storage.data_files import UNCACHED_WRITE_BYTES
from emberfs.storage.disk import FILE_BLOCKS, DiskFullError
from emberfs.storage.local_disk import MARKER, LocalDisk
from emberfs.storage.record import VERSION, Extent, Record
from tests.support.engine import open_chunks

SIZE = 64 << 10


async def reclaimed(chunks, blocks):
    while chunks.engine.space.allocator.used_blocks != blocks:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "options", [{}, {"uring": False}, {"direct": True}], ids=["uring", "threads", "direct"]
)
async def test_chunks_read_back_like_byte_arrays_across_restarts(tmp_path, options):
    rng = random.Random(1)
    model = {number: bytearray(SIZE) for number in range(1, 5)}

    def span():
        grain = rng.choice([1, BLOCK_BYTES])
        offset = rng.randrange(0, SIZE, grain)
        return offset, rng.randrange(grain, min(SIZE - offset, rng.choice([5000, SIZE])) + 1, grain)

    for _ in range(3):
        async with open_chunks(tmp_path, **options) as chunks:
            for _ in range(60):
                number, (offset, length) = rng.choice(list(model)), span()
                data = rng.randbytes(length) if rng.random() < 0.75 else length
                await chunks.write(number, offset, data)
                model[number][offset : offset + length] = bytes(data)
                ranges = [(rng.choice(list(model)), *span()) for _ in range(rng.choice([1, 300]))]
                got, outcomes, sums = await chunks.read(ranges, uncached=rng.random() < 0.5)
                expected = [(model[n][at : at + size], at) for n, at, size in ranges]
                assert got == b"".join(data for data, _ in expected)
                assert sums == b"".join(block_checksums(*piece) for piece in expected)
                assert max(outcomes) <= Outcome.ABSENT
            records = chunks.engine.scan(b"\0", b"\xff", 99)
            await reclaimed(chunks, sum(e.blocks for _, r in records for e in r.extents))


async def test_lent_blocks_and_read_ones_add_up_to_the_ranges(tmp_path):
    rng, size = random.Random(3), 400 << 10
    model = bytearray(rng.randbytes(size))
    async with open_chunks(tmp_path) as chunks:
        await chunks.write(1, 0, bytes(model))
        for offset, data in (100_000, b"another extent"), (200_000, 20_000):
            await chunks.write(1, offset, data)
            model[offset : offset + len(bytes(data))] = bytes(data)
        assert chunks.plan([(1, 0, size)], chunks.engine.disk.lend)[0].has_loans
        for _ in range(100):
            spans = [sorted(rng.sample(range(0, size, rng.choice([1, 4096])), 2)) for _ in "abc"]
            got, outcomes, sums = await chunks.read([(1, a, b - a) for a, b in spans], lent=True)
            assert got == b"".join(model[a:b] for a, b in spans)
            assert sums == b"".join(block_checksums(model[a:b], a) for a, b in spans)
            assert max(outcomes) <= Outcome.HOLES
        await chunks.write(2, 0, bytes(UNCACHED_WRITE_BYTES))
        assert not chunks.plan([(2, 0, size)], chunks.engine.disk.lend)[0].has_loans


async def test_uncached_reads_go_through_io_uring(tmp_path):
    ring = pytest.importorskip("emberfs.storage._uring", reason="built without liburing")
    try:
        ring.Ring().close()
    except OSError as error:
        pytest.skip(f"the kernel refuses io_uring: {error}")
    async with open_chunks(tmp_path) as chunks:
        await chunks.write(1, 0, b"x" * SIZE)
        chunks.engine.disk._readers.shutdown()
        assert (await chunks.read([(1, 0, 1)] * 1000, uncached=True))[0] == b"x" * 1000


async def test_a_small_change_writes_one_block_and_a_delete_returns_the_space(tmp_path):
    async with open_chunks(tmp_path) as chunks:
        assert (tmp_path / "data-0").stat().st_blocks == 0
        await chunks.write(1, 0, bytes(1 << 20))
        await chunks.write(1, 5000, b"small")
        assert (tmp_path / "data-0").stat().st_size == (1 << 20) + BLOCK_BYTES
        await chunks.delete(1)
        await reclaimed(chunks, 0)
        assert (tmp_path / "data-0").stat().st_blocks * 512 <= 2 * BLOCK_BYTES


async def test_concurrent_updates_share_their_syncs(tmp_path):
    async with open_chunks(tmp_path) as chunks:
        before = chunks.engine.committer.commits
        await asyncio.gather(*(chunks.write(number, 0, b"x") for number in range(1, 201)))
        assert chunks.engine.committer.commits - before < 100


async def test_blocks_are_not_reused_under_a_read(tmp_path):
    async with open_chunks(tmp_path) as chunks:
        await chunks.write(1, 0, b"a" * BLOCK_BYTES)
        plan, segments = chunks.plan([(1, 0, BLOCK_BYTES)])
        ticket = chunks.engine.space.begin_read()
        for letter in b"bcdef":
            await chunks.write(1, 0, bytes([letter]) * BLOCK_BYTES)
        await chunks.engine.fill(segments, plan.buffer)
        assert plan.finish()[0] == [b"a" * BLOCK_BYTES]
        chunks.engine.space.end_read(ticket)
        await reclaimed(chunks, 1)


@pytest.mark.parametrize("harm", ["flip", "cut", "index"])
async def test_damage_is_reported_rather_than_read(tmp_path, harm):
    async with open_chunks(tmp_path) as chunks:
        await chunks.write(1, 0, b"a" * SIZE)
        await chunks.write(2, 0, b"b" * SIZE)
        with open(tmp_path / "data-0", "r+b") as file:
            if harm == "flip":
                os.pwrite(file.fileno(), b"c", SIZE + 4000)
            elif harm == "cut":
                file.truncate(SIZE)
            else:
                key = KEY.pack(2, 2, 0)
                (entry,) = chunks.engine.disk.get_many([key])
                await chunks.engine.disk.commit({key: entry[:32] + b"\x09" + entry[33:]})
        got, outcomes, _ = await chunks.read([(1, 7, 3), (2, 0, 1)])
        assert (got[:3], outcomes) == (b"aaa", [Outcome.DATA, Outcome.DAMAGED])


async def test_a_full_disk_refuses_a_write_and_keeps_what_it_had(tmp_path):
    async with open_chunks(tmp_path, 16 << 20) as chunks:
        await chunks.write(1, 0, b"a" * (12 << 20))
        with pytest.raises(DiskFullError):
            await chunks.write(1, 0, b"b" * (12 << 20))
        assert (await chunks.read([(1, 0, 12 << 20)]))[0] == b"a" * (12 << 20)


WRITER = """
import asyncio, itertools, pathlib, sys
from tests.support.engine import open_chunks
async def main():
    async with open_chunks(pathlib.Path(sys.argv[1])) as chunks:
        for count in itertools.count(1):
            await chunks.write(1, 0, count.to_bytes(4) * 65536)
            print(count, flush=True)
asyncio.run(main())
"""


async def test_a_killed_engine_recovers_its_last_acknowledged_write_whole(tmp_path):
    for acknowledgements in (1, 9, 40):
        command = [sys.executable, "-c", WRITER, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            lines = [writer.stdout.readline() for _ in range(acknowledgements)]
            writer.send_signal(signal.SIGKILL)
            last = int([*lines, *writer.stdout][-1])
        async with open_chunks(tmp_path) as chunks:
            got, _, _ = await chunks.read([(1, 0, 4 * 65536)])
            assert got in (last.to_bytes(4) * 65536, (last + 1).to_bytes(4) * 65536)
            assert chunks.engine.space.allocator.used_blocks == 64


async def test_a_damaged_commit_count_never_makes_a_disk_look_newer(tmp_path):
    async with open_chunks(tmp_path) as chunks:
        await chunks.engine.disk.commit({COMMITS_KEY: b"\x7f" * 12})
    async with open_chunks(tmp_path) as chunks:
        assert chunks.engine.committer.commits == 1


def test_a_directory_that_is_in_use_foreign_or_from_the_future_is_refused(tmp_path):
    disk = LocalDisk(tmp_path / "ours", None)
    with pytest.raises(SetupError, match="in use by another storage service"):
        LocalDisk(tmp_path / "ours", None)
    disk.close()
    with pytest.raises(SetupError, match="something other than an emberfs disk"):
        LocalDisk(tmp_path, None)
    assert os.listdir(tmp_path) == ["ours"]
    (tmp_path / "ours" / MARKER).write_text("format 3\n")
    with pytest.raises(SetupError, match="has disk format 3"):
        LocalDisk(tmp_path / "ours", None)


def test_the_index_entry_of_format_1_is_frozen():
    record = Record(VERSION.pack(3, 4), 2, [Extent(1, 2, 7, b"AAAABBBB")], b"w" * 20)
    entry = bytes.fromhex(
        "50e35ede02000000010000001400000000000000000000030000000000000004"
        "0100000002000000070000000000000041414141424242427777777777777777777777777777777777777777"
    )
    assert record.encode(KEY.pack(1, 2, 3)) == entry
    assert Record.decode(KEY.pack(1, 2, 3), entry) == record
    assert Record.decode(KEY.pack(1, 2, 4), entry).damaged


def test_the_allocator_never_hands_out_a_block_twice_and_merges_what_returns():
    rng, allocator, held = random.Random(2), Allocator(1000, []), []
    for _ in range(2000):
        if allocator.free_blocks and rng.random() < 0.6:
            held.append(allocator.allocate(rng.randint(1, min(allocator.free_blocks, 60))))
        elif held:
            allocator.release(held.pop(rng.randrange(len(held))))
        blocks = [b for runs in held for first, n in runs for b in range(first, first + n)]
        assert len(set(blocks)) == len(blocks) == 1000 - allocator.free_blocks
    for runs in held:
        allocator.release(runs)
    assert allocator.free_runs() == [(0, 1000)]
    with pytest.raises(InvariantError):
        allocator.release([(5, 1)])


def test_no_run_of_blocks_spans_two_data_files():
    runs = Allocator(2 * FILE_BLOCKS, []).allocate(2 * FILE_BLOCKS)
    assert all(first // FILE_BLOCKS == (first + count) // FILE_BLOCKS for first, count in runs)


@pytest.mark.parametrize("offset", [0, 100], ids=["aligned", "unaligned"])
async def test_a_large_write_replaces_what_the_page_cache_had_of_its_blocks(tmp_path, offset):
    size = 2 * UNCACHED_WRITE_BYTES
    async with open_chunks(tmp_path) as chunks:
        for _ in range(3):
            data = allocate(size)
            data[:] = os.urandom(size)
            await chunks.write(1, offset, data)
            assert (await chunks.read([(1, offset, size)]))[:2] == (data, [Outcome.DATA])
            await chunks.delete(1)
            await reclaimed(chunks, 0)
            (tmp_path / "data-0").read_bytes()
