from array import array
from asyncio import Future

class Ring:
    def __init__(self) -> None:
        """Raises OSError where the kernel refuses io_uring."""

    def fileno(self) -> int:
        """Readable while there is something to pump."""

    def add(self, tag: Future[bool], files: array[int], packed: bytes, buffer: memoryview) -> None:
        """Queues the reading of packed SEGMENTs."""

    def pump(self) -> list[tuple[Future[bool], bool]]:
        """Submits and reaps. Returns each finished job's tag, and whether it read everything."""

    def close(self) -> None: ...
