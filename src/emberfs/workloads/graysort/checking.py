"""Count, checksum and order, from one pass over the files."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from emberfs import Client
from emberfs.workloads.graysort.records import (
    KEY_BYTES,
    PIECE_RECORDS,
    checksum,
    first_descent,
)
from emberfs.workloads.graysort.storage import Path, Stretch
from emberfs.workloads.graysort.workers import start_workers

TASK_RECORDS = 1 << 21
READ_RECORDS = 4 * PIECE_RECORDS


class ValidationError(ValueError):
    """The files are not the expected records in order."""


@dataclass(frozen=True)
class Summary:
    """What sorting must not change."""

    records: int
    checksum: int

    @classmethod
    def _total(cls, parts: Iterable["Summary"]) -> Self:
        parts = list(parts)
        return cls(sum(p.records for p in parts), sum(p.checksum for p in parts) % (1 << 64))


@dataclass(frozen=True)
class _Scan:
    summary: Summary
    first_number: int
    first_key: bytes
    last_key: bytes
    descent: int | None


def summarize(fs: Client, path: Path, *, workers: int | None = None, ray: bool = False) -> Summary:
    """The count and checksum of the records in a file or directory, in any order."""
    scans = _scan_all(fs, Stretch.find(fs, path), workers, ray)
    return Summary._total(scan.summary for scan in scans)


def validate(
    fs: Client, path: Path, expected: Summary, *, workers: int | None = None, ray: bool = False
) -> None:
    """Raises ValidationError unless `path` holds the records of `expected`, in order of key."""
    try:
        stretch = Stretch.find(fs, path)
    except ValueError as error:
        raise ValidationError(*error.args) from None
    scans = _scan_all(fs, stretch, workers, ray)
    found = Summary._total(scan.summary for scan in scans)
    if found.records != expected.records:
        fault = f"{str(path)!r} has {found.records:,} records instead of {expected.records:,}"
    elif (descent := _descent(scans)) is not None:
        fault = f"{stretch.describe(descent)} is out of order"
    elif found.checksum != expected.checksum:
        fault = (
            f"the checksum of {str(path)!r} is {found.checksum:016x} "
            f"instead of {expected.checksum:016x}"
        )
    else:
        return
    raise ValidationError(f"{fault}, so this is not the sorted input")


def _scan_all(fs: Client, stretch: Stretch, workers: int | None, ray: bool) -> list[_Scan]:
    with start_workers(fs, workers, ray) as pool:
        each = min(len(stretch) // pool.count + 1, TASK_RECORDS)
        return pool.map(_scan, stretch.split(each))


def _scan(fs: Client, stretch: Stretch) -> _Scan:
    scans = [_scan_piece(fs, piece) for piece in stretch.split(READ_RECORDS)]
    summary = Summary._total(scan.summary for scan in scans)
    return _Scan(summary, stretch.first, scans[0].first_key, scans[-1].last_key, _descent(scans))


def _scan_piece(fs: Client, piece: Stretch) -> _Scan:
    records = piece.read(fs)
    descent = first_descent(records)
    return _Scan(
        Summary(len(records), checksum(records)),
        piece.first,
        records[0, :KEY_BYTES].tobytes(),
        records[-1, :KEY_BYTES].tobytes(),
        None if descent is None else piece.first + descent,
    )


def _descent(scans: list[_Scan]) -> int | None:
    within = [scan.descent for scan in scans if scan.descent is not None]
    between = [b.first_number for a, b in pairwise(scans) if b.first_key < a.last_key]
    return min(within + between, default=None)
