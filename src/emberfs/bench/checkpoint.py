"""Save and load a model with torch.distributed.checkpoint, from one rank."""

import os
import secrets
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import isqrt
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from emberfs import Client
from emberfs.bench.applications import Step
from emberfs.bench.pattern import BLOCK_BYTES, Numbers, Pattern, block_numbers
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement
from emberfs.workloads.checkpoint import CheckpointReader, CheckpointWriter

_LAYERS = 24
_THREAD_COUNTS = (1, 4)
"""Which suits torch's writer depends on the file system, so the first round tries both."""


class Job:
    """It holds one copy of the model during a step, and none between steps."""

    def __init__(self, client: Client | None, folder: PurePosixPath, settings: Settings) -> None:
        self._client = client
        self._folder = folder
        self._settings = settings
        self._sizes = _model(settings.size_bytes)
        self._thread_counts: Sequence[int] = (1,) if client else _THREAD_COUNTS
        self._pattern = Pattern(0)
        self._path: str | None = None

    def prepare(self) -> None:
        """torch imports much on first use."""
        state = {"weight": torch.zeros(1)}
        self._save(state, threads=1)
        self._load(state)

    def steps(self) -> Sequence[Step]:
        return [self.save, self.load]

    def save(self) -> list[Measurement]:
        self._pattern = Pattern(secrets.randbits(64))
        state = self._allocate()
        for _, memory, numbers in _blocks(state):
            self._pattern.fill(memory, numbers)
        seconds, threads = min((self._save(state, each), each) for each in self._thread_counts)
        self._thread_counts = (threads,)
        # Without the winning count, since rounds are grouped by their method.
        method = "CheckpointWriter" if self._client else "FileSystemWriter, best thread_count"
        return [self._measurement("checkpoint_save", 1, seconds, method)]

    def load(self) -> list[Measurement]:
        state = self._allocate()
        loads, seconds, end = 0, 0.0, time.monotonic() + self._settings.seconds
        while not loads or time.monotonic() < end:
            for tensor in state.values():
                tensor.zero_()  # This also faults the pages in, as a model's are.
            loads, seconds = loads + 1, seconds + self._load(state)
            for name, memory, numbers in _blocks(state):
                self._pattern.verify(memory, numbers, f"{name} of {self._path!r}")
        method = "CheckpointReader" if self._client else "FileSystemReader"
        return [self._measurement("checkpoint_load", loads, seconds, method)]

    def _allocate(self) -> dict[str, Any]:
        sizes = self._sizes.items()
        return {name: torch.empty(size // 2, dtype=torch.bfloat16) for name, size in sizes}

    def _save(self, state: dict[str, Any], threads: int) -> float:
        if self._path:
            (self._client.rmtree if self._client else shutil.rmtree)(self._path)
        self._path = str(self._folder / f"checkpoint-{secrets.token_hex(4)}")
        if self._client:
            writer = CheckpointWriter(self._client, self._path)
        else:
            writer = dcp.FileSystemWriter(self._path, sync_files=True, thread_count=threads)
        return _timed(dcp.save, state, storage_writer=writer)

    def _load(self, state: dict[str, Any]) -> float:
        path = str(self._path)
        if self._client:
            return _timed(dcp.load, state, storage_reader=CheckpointReader(self._client, path))
        _drop_pages(path)
        seconds = _timed(dcp.load, state, storage_reader=dcp.FileSystemReader(path))
        _drop_pages(path)  # A second copy would only crowd the servers' data out of memory.
        return seconds

    def _measurement(self, name: str, times: int, seconds: float, method: str) -> Measurement:
        rate = times * self._settings.size_bytes / MIB / seconds
        return Measurement(name, rate, "MiB/s", seconds, f"{method}, {len(self._sizes)} tensors")


def _model(size_bytes: int) -> dict[str, int]:
    """The bytes of each tensor, in whole blocks: an embedding, and layers as in a transformer."""
    square_bytes = size_bytes * 7 // 8 // (12 * _LAYERS)
    vector_bytes = 2 * isqrt(square_bytes // 2)

    def tensors() -> Iterator[tuple[str, int]]:
        yield "embedding", size_bytes // 8
        for layer in count():
            for name, widths in (("attention", 3), ("projection", 1), ("up", 4), ("down", 4)):
                yield f"{layer}.{name}.weight", widths * square_bytes
                yield f"{layer}.{name}.bias", widths * vector_bytes
            yield from ((f"{layer}.norm{number}", vector_bytes) for number in range(2))

    sizes, left_bytes, wanted = {}, size_bytes, tensors()
    while left_bytes:
        name, size = next(wanted)
        sizes[name] = min(max(size - size % BLOCK_BYTES, BLOCK_BYTES), left_bytes)
        left_bytes -= sizes[name]
    return sizes


def _blocks(state: dict[str, Any]) -> Iterator[tuple[str, memoryview, Numbers]]:
    offset = 0
    for name, tensor in state.items():
        yield name, tensor.view(torch.uint8).numpy().data, block_numbers(offset, tensor.nbytes)
        offset += tensor.nbytes


def _timed(call: Callable[..., object], state: dict[str, Any], **storage: Any) -> float:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        start = time.monotonic()
        try:
            call(state, no_dist=True, **storage)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None
        return time.monotonic() - start


def _drop_pages(folder: str) -> None:
    for name in os.listdir(folder):
        with open(os.path.join(folder, name), "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
