"""The result of one look."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from emberfs.errors import SetupError


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Something optional is missing."""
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
        cause, _, remedy = str(error).partition("; ")
        return Finding(check, otherwise, cause, remedy)
