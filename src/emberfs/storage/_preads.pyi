from array import array

def read(files: array[int], packed: bytes, buffer: memoryview, cached_only: bool) -> bytes:
    """With `cached_only`, returns the SEGMENTs that would wait. Else zeroes unreadable blocks."""
