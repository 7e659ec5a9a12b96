"""The result of one look."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from emberfs.errors import SetupError

MAX_NAMED = 5
"""In one finding. Further names are only counted."""


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Something optional is missing, or needs attention while the cluster still works."""
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    remedy: str | None = None


def examine(check: str, look: Callable[[], str], otherwise: Verdict = Verdict.WARNING) -> Finding:
    """`look` describes what is there, or raises SetupError."""
    try:
        return Finding(check, Verdict.OK, look())
    except SetupError as error:
        return from_line(check, otherwise, str(error))


def from_line(check: str, verdict: Verdict, line: str) -> Finding:
    """`line` is a cause, then a semicolon and the remedy."""
    cause, _, remedy = line.partition("; ")
    return Finding(check, verdict, cause, remedy or "see `emberfs status` and the services' logs")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = len(ordered) - MAX_NAMED
    return ", ".join(ordered[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
