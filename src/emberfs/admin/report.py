"""What a check found."""

from collections import Counter
from dataclasses import dataclass, field

from emberfs.chunk import EPOCH_INDEX, KEY

MAX_LISTED = 1000
"""Of the repaired findings, and of the others. Further ones are only counted."""


@dataclass(slots=True)
class Finding:
    kind: str
    message: str
    inode: int = 0
    """0 if it concerns none."""
    entry: tuple[int, bytes] | None = None
    """A directory and a name, if it concerns that one name."""
    repaired: bool = False
    paths: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class Report:
    checked: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    repaired: int = 0
    remaining: int = 0
    """Problems, and whatever could not be checked."""
    kinds: Counter[str] = field(default_factory=Counter)
    """Of those that remain, listed or not."""

    def add(self, finding: Finding) -> None:
        self.repaired += finding.repaired
        self.remaining += not finding.repaired
        if not finding.repaired:
            self.kinds[finding.kind] += 1
        if (self.repaired if finding.repaired else self.remaining) <= MAX_LISTED:
            self.findings.append(finding)

    def add_chunk(self, kind: str, key: bytes, message: str, *, repaired: bool = False) -> None:
        chain, content, index = KEY.unpack(key)
        what = "the truncate mark" if index == EPOCH_INDEX else f"chunk {index}"
        # A content has the number of its inode.
        self.add(Finding(kind, f"{what} (chain {chain}) {message}", content, repaired=repaired))
