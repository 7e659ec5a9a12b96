"""Input for a sort."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from emberfs import Client
from emberfs.workloads.graysort.checking import Summary
from emberfs.workloads.graysort.records import (
    KEY_BYTES,
    PIECE_RECORDS,
    RECORD_BYTES,
    Records,
    checksum,
)
from emberfs.workloads.graysort.storage import Path, Scratch, publishing
from emberfs.workloads.graysort.workers import start_workers

FILE_RECORDS = 1 << 21
MAX_RECORDS = FILE_RECORDS * 1_000_000
"""Beyond this, the names of the parts would not list in order."""
_DRAWS_PER_RECORD = -(-RECORD_BYTES // 8)


def generate(
    fs: Client,
    path: Path,
    records: int,
    *,
    seed: int = 0,
    workers: int | None = None,
    ray: bool = False,
) -> Summary:
    """Makes the directory `path`, with random records that depend on `seed` alone."""
    if not (isinstance(records, int | np.integer) and 0 <= records <= MAX_RECORDS):
        raise ValueError(f"{records!r} is not a count of records; give 0 to {MAX_RECORDS:,}")
    numbers = range(records)
    with publishing(fs, path) as scratch, start_workers(fs, workers, ray) as pool:
        parts = (numbers[first : first + FILE_RECORDS] for first in numbers[::FILE_RECORDS])
        return Summary._total(pool.map(partial(_write_part, scratch, seed), parts))


def _write_part(scratch: Scratch, seed: int, fs: Client, numbers: range) -> Summary:
    random = np.random.PCG64(seed)
    random.advance(numbers.start * _DRAWS_PER_RECORD)
    summaries = []

    def pieces() -> Iterator[Records]:
        for first in numbers[::PIECE_RECORDS]:
            count = min(PIECE_RECORDS, numbers.stop - first)
            draws = random.random_raw((count, _DRAWS_PER_RECORD)).astype("<u8", copy=False)
            records = draws.view(np.uint8)[:, :RECORD_BYTES].copy()
            records[:, KEY_BYTES : KEY_BYTES + 8].view(">u8")[:, 0] = np.arange(count) + first
            summaries.append(Summary(count, checksum(records)))
            yield records

    scratch.write(fs, scratch.part(numbers.start // FILE_RECORDS), pieces())
    return Summary._total(summaries)
