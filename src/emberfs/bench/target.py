"""What the workloads need from the thing that they measure."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from secrets import token_hex
from typing import Protocol

from emberfs.bench.pattern import Numbers

MIB = 1 << 20

# Reads the blocks at these byte offsets into the buffer, back to back; returns the bytes read.
ReadBlocks = Callable[[memoryview, Numbers], int]
# Reads on from where the last call ended; returns the bytes read, 0 at the end.
ReadNext = Callable[[memoryview], int]


@dataclass(frozen=True)
class ReadMode:
    """One way to read a file from start to end."""

    name: str
    request_bytes: int
    direct: bool = False


class Target(Protocol):
    """A file system, reached one way. No read may be answered from the client's own cache."""

    # Whether a batch travels as one request, rather than as a loop of calls.
    batches: bool
    # How long the client may answer from what it remembers of a file's attributes.
    cache_seconds: float

    def make_folder(self, path: PurePosixPath) -> None:
        """Fails if it exists."""

    def remove_tree(self, path: PurePosixPath) -> None: ...

    def write_stream(self, path: PurePosixPath, pieces: Iterable[memoryview]) -> None:
        """Durable on return. Each piece is overwritten by the next."""

    def read_modes(self, path: PurePosixPath) -> Sequence[ReadMode]: ...

    def open_stream(
        self, path: PurePosixPath, mode: ReadMode
    ) -> AbstractContextManager[ReadNext]: ...

    def open_blocks(self, path: PurePosixPath) -> AbstractContextManager[ReadBlocks]: ...

    def write_files(self, files: Mapping[str, memoryview]) -> None:
        """Durable on return."""

    def file_sizes(self, paths: Sequence[str]) -> list[int]: ...

    def read_files(self, paths: Sequence[str]) -> Sequence[bytes | memoryview]: ...


@contextmanager
def scratch_folder(target: Target, parent: PurePosixPath) -> Iterator[PurePosixPath]:
    """A new folder, removed afterwards. Nothing else in `parent` is touched."""
    folder = parent / f"emberfs-bench-{token_hex(6)}"
    target.make_folder(folder)
    try:
        yield folder
    except BaseException as cause:
        try:
            target.remove_tree(folder)
        except OSError:
            # What broke the run has probably broken this too, and is the better explanation.
            cause.add_note(f"remove {str(folder)!r}, which was left behind")
        raise
    target.remove_tree(folder)
