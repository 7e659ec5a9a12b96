def allocate(size: int) -> memoryview:
    """Writable and uninitialised; page-aligned if it holds a page or more."""

def empty_bytes(size: int) -> tuple[bytes, memoryview]:
    """A new bytes object and a view through which to fill it, before anyone else sees it."""
