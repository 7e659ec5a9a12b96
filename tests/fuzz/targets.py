"""Seeded mutation fuzzing of what parses untrusted bytes.

    python -m tests.fuzz [--rounds N] [--seed N]

runs these against native modules built with AddressSanitizer and UndefinedBehaviorSanitizer.
Each target returns a count of how its inputs fared, to show that they reach beyond the first check.
"""

import asyncio
import contextlib
import struct
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from emberfs.chains import _batches
from emberfs.chunk import BLOCK_BYTES, KEY, RANGE, Outcome
from emberfs.errors import SetupError
from emberfs.net.frames import FrameError, Kind, encode
from emberfs.net.rpc import FilePart
from emberfs.runtime.checksums import block_checksums, checksum
from emberfs.storage._reads import ReadPlan
from emberfs.storage.local_disk import LocalDisk
from emberfs.storage.record import VERSION, Extent, Record
from tests.net.test_frames import Collector
from tests.support.engine import open_chunks, running

EDGES = [0, 1, 4095, 4096, 1 << 24, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, how = rng.randrange(len(data) + 1), rng.randrange(5)
        if how == 0:
            del data[at : at + rng.choice([1, 4, 1 << 20])]
        elif how == 1:
            data[at:at] = rng.randbytes(rng.choice([1, 4, 16]))
        elif how == 2:
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", rng.choice(EDGES))
        elif at < len(data):
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def frame_decoder(rng, rounds):
    """Only messages that were sent may come out, in order."""
    fared = Counter()
    for _ in range(rounds):
        messages = [rng.randbytes(rng.choice([0, 9, 70])) for _ in range(3)]
        stream = b"".join(
            b"".join(encode(Kind.REQUEST, call, message, [bytes(rng.choice([0, 0, 30]))]))
            for call, message in enumerate(messages)
        )
        collector = Collector()
        try:
            collector.feed(mutate(rng, stream), rng.choice([1, 7, 4096]))
            fared["waiting"] += 1
        except FrameError:
            fared["refused"] += 1
        assert all(message == messages[call] for call, message, _ in collector.frames)
    return fared


def _ranges(rng):
    spans = [(rng.randrange(40000), rng.randrange(1, 99000)) for _ in range(rng.randint(1, 4))]
    return np.array([(1, 0, 1, 0, *span) for span in spans], RANGE).tobytes()


def _lend(place, blocks):
    return FilePart(-1, place, blocks * BLOCK_BYTES)


def read_planner(rng, rounds):
    """Hostile ranges, and index entries that are malformed although their checksum holds."""
    fared, key = Counter(), KEY.pack(1, 1, 0)
    extents = [Extent(0, 2, 5, bytes(8)), Extent(4, 27, 90, bytes(108))]
    good = Record(VERSION.pack(1, 1), 0, extents, bytes(20)).encode(key)
    for _ in range(rounds):
        raw = mutate(rng, _ranges(rng)) if rng.random() < 0.3 else _ranges(rng)
        body = mutate(rng, good[4:])
        entry = checksum(body, checksum(key)).to_bytes(4, "little") + body
        decoded = Record.decode(key, entry)
        try:
            plan = ReadPlan(raw)
        except ValueError:
            fared["refused"] += 1
            continue
        plan.locate([entry] * len(plan.keys), rng.choice([None, _lend]))
        if plan.keys[0] == key:
            assert (plan.outcomes[0] == Outcome.DAMAGED) == decoded.damaged
        fared[Outcome(plan.outcomes[0]).name] += 1
        assert sum(map(len, plan.finish()[0])) == plan.size
    return fared


def reply_verifier(rng, rounds):
    """Whatever a reply claims, a range that passes has the bytes that were sent."""
    fared = Counter()
    for _ in range(rounds):
        raw = _ranges(rng)
        ranges = np.frombuffer(raw, RANGE)
        pieces = [rng.randbytes(int(length)) for length in ranges["length"]]
        sums = b"".join(map(block_checksums, pieces, ranges["offset"].tolist()))
        reply = [bytes(len(pieces)), sums, b"".join(pieces)]
        which = rng.randrange(3)
        reply[which] = mutate(rng, reply[which])
        positions = np.cumsum([0, *map(len, pieces[:-1])])
        out = memoryview(bytearray(sum(map(len, pieces))))
        outcomes = _batches.accept(raw, *reply[:2], memoryview(reply[2]), out, positions)
        for outcome, at, piece in zip(outcomes, positions, pieces, strict=True):
            fared["passed" if outcome <= Outcome.ABSENT else "failed"] += 1
            assert outcome > Outcome.ABSENT or out[at : at + len(piece)] == piece
    return fared


def engine_recovery(rng, rounds):
    """After damage to index entries and blocks, each chunk reads right or fails."""
    fared = Counter()

    async def one_disk(directory):
        written = {n: rng.randbytes(rng.randrange(1, 5 * BLOCK_BYTES)) for n in range(1, 13)}
        async with open_chunks(directory) as chunks:
            await asyncio.gather(*(chunks.write(n, 0, data) for n, data in written.items()))
            await asyncio.gather(*(chunks.write(n, 0, data[:9]) for n, data in written.items()))
        with contextlib.closing(LocalDisk(directory, 64 << 20, uring=rng.random() < 0.5)) as disk:
            rows = rng.sample(disk.scan(b"\0", b"\xff\xff", 99), 4)
            await disk.commit({key: mutate(rng, value) for key, value in rows})
            data_file = directory / "data-0"
            data_file.write_bytes(mutate(rng, data_file.read_bytes()))
            async with running(disk) as chunks:
                await chunks.write(99, 0, rng.randbytes(8 * BLOCK_BYTES))
                for number, data in written.items():
                    wanted = [(number, 0, len(data))]
                    got, (outcome,), _ = await chunks.read(wanted, uncached=rng.random() < 0.5)
                    assert outcome == Outcome.DAMAGED or got == data
                    fared[Outcome(outcome).name] += 1

    for _ in range(max(rounds // 100, 2)):
        with tempfile.TemporaryDirectory() as directory:
            try:
                asyncio.run(one_disk(Path(directory)))
            except SetupError:
                fared["refused"] += 1
    return fared


TARGETS = [frame_decoder, read_planner, reply_verifier, engine_recovery]
