from array import array

def read(files: array[int], packed: bytes, buffer: memoryview, cached_only: bool) -> bytes:
    """With `cached_only`, returns the SEGMENTs that would wait. Else zeroes unreadable blocks."""

class Residency:
    def __init__(self, file: int) -> None: ...
    def covers(self, offset: int, size: int) -> bool:
        """Whether all of this range of the file is in the page cache."""
