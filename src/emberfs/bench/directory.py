"""Any directory, through system calls."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from emberfs.bench.pattern import BLOCK_BYTES, Numbers
from emberfs.bench.target import MIB, ReadBlocks, ReadMode, ReadNext

# Some file systems are at their best under the kernel's read-ahead, others without the copy
# through its cache, so both are tried.
_BUFFERED = ReadMode("buffered", MIB)
_DIRECT = ReadMode("O_DIRECT", 16 * MIB, direct=True)


class DirectoryTarget:
    """A `Target`. Files are read with O_DIRECT, or after their cached pages are dropped."""

    batches = False
    # One second is what FUSE file systems commonly let the kernel keep names and attributes.
    cache_seconds = 1.1

    def make_folder(self, path: PurePosixPath) -> None:
        os.mkdir(path)

    def remove_tree(self, path: PurePosixPath) -> None:
        shutil.rmtree(path)

    def write_stream(self, path: PurePosixPath | str, pieces: Iterable[memoryview]) -> None:
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            for piece in pieces:
                while piece:
                    piece = piece[os.write(descriptor, piece) :]
            os.fsync(descriptor)

    def read_modes(self, path: PurePosixPath) -> Sequence[ReadMode]:
        return (_BUFFERED, _DIRECT) if _takes_direct(path) else (_BUFFERED,)

    @contextmanager
    def open_stream(self, path: PurePosixPath, mode: ReadMode) -> Iterator[ReadNext]:
        with _opened(path, os.O_RDONLY | (os.O_DIRECT if mode.direct else 0)) as descriptor:
            _drop_pages(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            yield lambda out: os.readv(descriptor, [out])
            # A second copy of the file would only crowd the servers' data out of memory.
            _drop_pages(descriptor)

    @contextmanager
    def open_blocks(self, path: PurePosixPath) -> Iterator[ReadBlocks]:
        direct = _takes_direct(path)
        with _opened(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)) as descriptor:
            _drop_pages(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

            def read(out: memoryview, offsets: Numbers) -> int:
                done = 0
                for offset in offsets.tolist():
                    done += os.preadv(descriptor, [out[done : done + BLOCK_BYTES]], offset)
                    if not direct:
                        _drop_pages(descriptor)
                return done

            yield read

    def write_files(self, files: Mapping[str, memoryview]) -> None:
        for path, data in files.items():
            self.write_stream(path, [data])

    def file_sizes(self, paths: Sequence[str]) -> list[int]:
        return [os.stat(path).st_size for path in paths]

    def read_files(self, paths: Sequence[str]) -> Sequence[bytes]:
        contents = []
        for path in paths:
            with _opened(path, os.O_RDONLY) as descriptor:
                _drop_pages(descriptor)
                contents.append(os.read(descriptor, BLOCK_BYTES))
        return contents


@contextmanager
def _opened(path: PurePosixPath | str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _drop_pages(descriptor: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _takes_direct(path: PurePosixPath) -> bool:
    try:
        with _opened(path, os.O_RDONLY | os.O_DIRECT):
            return True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
