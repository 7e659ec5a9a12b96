class ReadPlan:
    keys: list[bytes]
    outcomes: bytearray
    """An Outcome per range. One that is set before `locate` refuses that range."""
    buffer: memoryview
    size: int

    def __init__(self, raw: bytes) -> None:
        """From packed RANGEs. Raises ValueError if they are malformed or beyond the limits."""

    def chains(self) -> set[int]: ...
    def epoch(self, index: int) -> int: ...
    def locate(self, entries: list[bytes | None]) -> bytes:
        """From each key's index entry, the packed SEGMENTs to read into `buffer`."""

    def finish(self) -> tuple[memoryview, bytes]:
        """Verifies the buffer; returns the ranges back to back, and their checksums."""
