"""Time threads that walk separate parts of one cold mapping, against a plain read of the file.

Exits 1 if they take more than three times as long.
"""

import argparse
import mmap
import os
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import FileIO
from pathlib import Path
from statistics import median

from benchmarks.driver import add_directory_flag, markdown, run_driver, work_directory
from benchmarks.systems import COPIES, Cluster
from emberfs.bench.target import MIB
from emberfs.cli.text import parse_size

_MOST_RATIO = 3.0
_ROUNDS = 3


def _read(file: FileIO) -> None:
    block = bytearray(MIB)
    while file.readinto(block):
        pass


def _walk(threads: int, file: FileIO) -> None:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        part_bytes = -(-len(mapping) // threads)

        def walk(start: int) -> None:
            with memoryview(mapping)[start : start + part_bytes] as part:
                zlib.crc32(part)  # Touches every byte, without the GIL.

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(walk, range(0, len(mapping), part_bytes)))


def _cold_seconds(path: Path, work: Callable[[FileIO], None]) -> float:
    with FileIO(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.monotonic()
        work(file)
        return time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.mapping",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--size", default="1GiB", help="of the file, in whole MiB")
    parser.add_argument("--threads", type=int, default=4, choices=range(1, 65), metavar="N")
    add_directory_flag(parser)
    flags = parser.parse_args()
    size_mib = max(parse_size(flags.size) // MIB, 1)

    ways = {"Plain read": _read, f"Mapping, {flags.threads} threads": partial(_walk, flags.threads)}
    with (
        work_directory(flags.dir, COPIES * size_mib * MIB) as directory,
        Cluster(directory).running() as cluster,
        cluster.mounted(),
    ):
        path = cluster.mountpoint / "weights"
        with path.open("wb") as file:
            file.writelines([os.urandom(MIB)] * size_mib)
        rounds = [[_cold_seconds(path, work) for work in ways.values()] for _ in range(_ROUNDS)]
    plain, mapped = (median(column) for column in zip(*rounds, strict=True))
    rows = [
        [way, f"{seconds:.2f}", f"{seconds / plain:.2f}"]
        for way, seconds in zip(ways, (plain, mapped), strict=True)
    ]
    print(markdown([f"{size_mib:,} MiB, median of {_ROUNDS}", "s", "Ratio"], rows))
    return 0 if mapped <= _MOST_RATIO * plain else 1


if __name__ == "__main__":
    run_driver(main)
