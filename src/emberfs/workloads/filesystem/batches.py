"""Many reads and removals at a time, with fsspec's rules for ranges and errors."""

import errno
import operator
import posixpath
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from emberfs import Client, File, RangeError

T = TypeVar("T")

CALLS_AT_ONCE = 32
MAX_OFFSET = (1 << 63) - 1
_PATH_ERRORS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG}
)


def is_about_path(error: OSError) -> bool:
    """As against an outage or damage, which callers must not take for a missing file."""
    return error.errno in _PATH_ERRORS


def for_each(call: Callable[[str], T], paths: Sequence[str]) -> list[T | OSError]:
    """Calls that are under way together share their requests, and their transactions at meta."""

    def attempt(path: str) -> T | OSError:
        try:
            return call(path)
        except OSError as error:
            if not is_about_path(error):
                raise
            return error

    if len(paths) < 2:
        return list(map(attempt, paths))
    with ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
        return list(threads.map(attempt, paths))


def raise_first(outcomes: Iterable[object]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome


def outermost(paths: Iterable[str]) -> list[str]:
    """Without those that lie beneath another."""
    given = dict.fromkeys(paths)

    def nested(path: str) -> bool:
        while path != "/":
            if (path := posixpath.dirname(path)) in given:
                return True
        return False

    return [path for path in given if not nested(path)]


def read_slices(
    client: Client, paths: Sequence[str], starts: Sequence[int | None], ends: Sequence[int | None]
) -> Sequence[bytes | OSError]:
    """Each is contents[start:end], or why that file cannot be opened."""
    try:
        if all(end is None for end in ends) and not any(starts):
            return client.read_files(paths)
        offsets = [operator.index(start or 0) for start in starts]
        stops = [-1 if end is None else operator.index(end) for end in ends]
        if all(0 <= a <= b <= MAX_OFFSET for a, b in zip(offsets, stops, strict=True)):
            return client.read_ranges(paths, offsets, list(map(operator.sub, stops, offsets)))
    except OSError as error:
        if not (isinstance(error, RangeError) or is_about_path(error)):
            raise
    return _read_clipped(client, paths, list(map(slice, starts, ends)))


def _read_clipped(
    client: Client, paths: Sequence[str], slices: Sequence[slice]
) -> list[bytes | OSError]:
    """Through open files: a size found by path may be that of a file since replaced."""
    with ExitStack() as stack:

        def open_sized(path: str) -> tuple[File, int]:
            file = stack.enter_context(client.open(path, "rb"))
            return file, file.stat().st_size

        distinct = list(dict.fromkeys(paths))
        opened = dict(zip(distinct, for_each(open_sized, distinct), strict=True))
        files, offsets, lengths = [], [], []
        for path, part in zip(paths, slices, strict=True):
            if not isinstance(found := opened[path], OSError):
                start, stop, _ = part.indices(found[1])
                files.append(found[0])
                offsets.append(start)
                lengths.append(max(stop - start, 0))
        try:
            pieces = iter(client.read_ranges(files, offsets, lengths) if files else ())
        except RangeError:  # One has shrunk meanwhile.
            pieces = map(File.pread, files, lengths, offsets)
        return [each if isinstance(each := opened[p], OSError) else next(pieces) for p in paths]
