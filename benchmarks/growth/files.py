"""Ten times the files."""

import itertools
import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.driver import say
from benchmarks.growth.crowd import Step
from benchmarks.growth.plan import Plan
from benchmarks.growth.sides import TIMES, Side, compare, two_clusters
from benchmarks.growth.steps import counted
from benchmarks.systems import COPIES, Cluster
from emberfs import Client
from emberfs.bench.pattern import BLOCK_BYTES, Numbers, Pattern, WrongDataError

FOLDER_FILES = 1000
# The rest are empty, which makes a million in a fraction of the time.
_ONE_WITH_DATA_IN = 50
_BATCH = 250
_FILLERS = 3
_PATTERN = Pattern(1)


def measure(plan: Plan) -> str:
    needed_bytes = plan.files * (2048 + COPIES * BLOCK_BYTES // _ONE_WITH_DATA_IN)
    with two_clusters(plan, needed_bytes) as (small, large):
        start = time.monotonic()
        files = _fill(large, plan.files, start + plan.fill_seconds)
        seconds = time.monotonic() - start
        fewer = _fill(small, max(files // TIMES, FOLDER_FILES), float("inf"))
        table = compare(
            plan,
            Side(f"{fewer:,} files", small, partial(_steps, fewer)),
            Side(f"{files:,} files", large, partial(_steps, files)),
        )
    note = (
        f"Folders have {FOLDER_FILES:,} files. One file in {_ONE_WITH_DATA_IN} has 4 KiB, and the "
        f"rest are empty. Making {files:,} took {seconds:.0f} s."
    )
    if files < plan.files:
        note += f" **That is short of {plan.files:,}**, which needs more `--fill-seconds`."
    return f"{table}\n\n{note}"


def _fill(cluster: Cluster, files: int, deadline: float) -> int:
    """How many there are, which is fewer if the time ran out."""
    say(f"making {files:,} files")
    folders = itertools.count()
    made: list[int] = []

    def fill() -> None:
        while time.monotonic() < deadline and (folder := next(folders)) < files // FOLDER_FILES:
            numbers = np.arange(folder * FOLDER_FILES, (folder + 1) * FOLDER_FILES)
            contents = dict.fromkeys(map(_path, numbers.tolist()), b"")
            with_data = numbers[::_ONE_WITH_DATA_IN]
            contents.update(zip(map(_path, with_data.tolist()), _blocks(with_data), strict=True))
            client.mkdir(f"/{folder}")
            client.write_files(contents)
            made.append(folder)
            if folder % 100 == 99:
                say(f"  {(folder + 1) * FOLDER_FILES:,}")

    with cluster.connect() as client, ThreadPoolExecutor(_FILLERS) as pool:
        try:
            for filler in [pool.submit(fill) for _ in range(_FILLERS)]:
                filler.result()
        finally:
            deadline = 0
    return len(made) * FOLDER_FILES


def _steps(files: int, client: Client, _: int) -> Mapping[str, Step]:
    generator, serial = np.random.default_rng(), itertools.count()
    blocks = _blocks(np.arange(_BATCH))

    def any_folder() -> str:
        return f"/{random.randrange(files // FOLDER_FILES)}"

    def read() -> int:
        choices = files // _ONE_WITH_DATA_IN
        numbers = generator.choice(choices, min(_BATCH, choices), replace=False) * _ONE_WITH_DATA_IN
        data = b"".join(client.read_files([_path(number) for number in numbers.tolist()]))
        _PATTERN.verify(memoryview(data), numbers, "the small files")
        return len(numbers)

    def list_folder() -> int:
        if (count := len(client.listdir(any_folder()))) != FOLDER_FILES:
            raise WrongDataError(f"a folder lists {count} of its {FOLDER_FILES} files")
        return count

    def rename() -> int:
        there, away = _path(random.randrange(files)), f"{any_folder()}/away"
        client.rename(there, away)
        client.rename(away, there)
        return 2

    def create() -> int:
        folder = any_folder()
        client.write_files({f"{folder}/new{next(serial)}": block for block in blocks})
        return len(blocks)

    return {
        "Stat of any file": counted(lambda: client.stat(_path(random.randrange(files)))),
        "Read of any 4 KiB file, batched": read,
        "Listing, for each name": list_folder,
        "Rename": rename,
        "Durable create of a 4 KiB file, batched": create,
    }


def _path(number: int) -> str:
    return f"/{number // FOLDER_FILES}/{number}"


def _blocks(numbers: Numbers) -> list[bytes]:
    data = memoryview(bytearray(len(numbers) * BLOCK_BYTES))
    _PATTERN.fill(data, numbers)
    return [bytes(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
