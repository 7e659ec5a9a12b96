from collections.abc import Callable

from emberfs.net.rpc import FilePart, Part

def used_runs(rows: list[tuple[bytes, bytes]], chain_blocks: dict[int, int]) -> bytearray:
    """Place and blocks of the intact entries' extents, 8 bytes each. Adds them up by chain."""

class ReadPlan:
    keys: list[bytes]
    outcomes: bytearray
    """An Outcome per range. One that is set before `locate` refuses that range."""
    buffer: memoryview
    size: int
    has_holes: bool
    """Once located: some range is of HOLES, or ABSENT."""
    has_loans: bool
    has_damage: bool
    """Once finished."""

    def __init__(self, raw: bytes) -> None:
        """From packed RANGEs. Raises ValueError if they are malformed or beyond the limits."""

    def chains(self) -> set[int]: ...
    def epoch(self, index: int) -> int: ...
    def locate(
        self, entries: list[bytes | None], lend: Callable[[int, int], FilePart | None] | None = None
    ) -> bytes:
        """From each key's index entry, the packed SEGMENTs to read into `buffer`.

        Long runs of whole blocks that `lend` has a part for are neither read nor verified.
        """

    def finish(self) -> tuple[list[Part], bytes]:
        """Verifies the buffer; returns the ranges back to back, and their checksums."""
