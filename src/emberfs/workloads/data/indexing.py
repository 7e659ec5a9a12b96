"""Finds each shard's index, or builds it. Ranks that start together share the work."""

import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from emberfs import Client, File
from emberfs.workloads.data import index
from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.index import MAX_SAMPLE_BYTES, Spans
from emberfs.workloads.data.index_places import Place, is_unusable, places_for
from emberfs.workloads.data.shards import Shard, Shards

Scan: TypeAlias = Callable[[File, Shard], Spans]

_GROUP_SHARDS = 64


def all_spans(shards: Shards, kind: str, scan: Scan, index_dir: str | None) -> Iterator[Spans]:
    fs, listed = shards.fs, shards.all
    places = [places_for(fs, shard.name, kind, index_dir) for shard in listed]
    found: dict[int, Spans | None] = {}
    for first in range(0, len(listed), _GROUP_SHARDS):
        best = [each[0] for each in places[first : first + _GROUP_SHARDS]]
        for number, data in enumerate(_read_together(fs, best), first):
            found[number] = index.decode(listed[number], data, places[number][0].path)
    missing = [number for number in range(len(listed)) if found.get(number) is None]
    # In an order of its own, each rank mostly meets shards that no other is working on.
    secrets.SystemRandom().shuffle(missing)
    for wait in (False, True):
        for number in missing:
            if found.get(number) is None:
                found[number] = _obtain(fs, listed[number], places[number], scan, wait=wait)
    return (spans for number in range(len(listed)) if (spans := found.pop(number)) is not None)


def oversized(name: str, offset: int) -> DatasetError:
    return DatasetError(
        f"{name!r} has a sample of more than {MAX_SAMPLE_BYTES >> 20} MiB at offset {offset}; "
        "check the file's format, or split the sample"
    )


def _read_together(fs: Client, places: Sequence[Place]) -> list[bytes]:
    """Nothing unless all are there; the slower way then finds those that are."""
    try:
        return fs.read_files([place.path for place in places])
    except OSError as error:
        if not is_unusable(error):
            raise
        return []


def _obtain(
    fs: Client, shard: Shard, places: Sequence[Place], scan: Scan, *, wait: bool
) -> Spans | None:
    """None only if another process is building it, and `wait` is false."""
    for place in places:
        if stored := index.decode(shard, place.read(), place.path):
            return stored
    spans = None
    for place in places:
        try:
            with place.locked(wait=wait):
                if stored := index.decode(shard, place.read(), place.path):
                    return stored
                spans = spans or _scanned(fs, shard, scan)
                place.write(index.encode(shard, spans))
                return spans
        except BlockingIOError:
            return spans
        except OSError as error:
            # A lone place is the one that the user chose.
            if not is_unusable(error) or len(places) == 1:
                raise
    spans = spans or _scanned(fs, shard, scan)
    warnings.warn(
        "an index can be stored neither beside its data nor in this machine's cache, so every "
        "start builds it again; give a writable directory of the cluster as index_dir",
        RuntimeWarning,
        stacklevel=1,
    )
    return spans


def _scanned(fs: Client, shard: Shard, scan: Scan) -> Spans:
    with fs.open(shard.name, "rb") as file:
        try:
            spans = scan(file, shard)
        except DatasetError:
            shard.confirm(file)  # That it is still being written is the better explanation.
            raise
        shard.confirm(file)
    if len(large := spans.offsets[spans.lengths > MAX_SAMPLE_BYTES]):
        raise oversized(shard.name, int(large[0]))
    return spans
