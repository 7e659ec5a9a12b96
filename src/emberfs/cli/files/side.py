"""What a copy needs from the place that it reads or writes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

Data = bytes | bytearray | memoryview


class Reader(Protocol):
    async def readinto(self, buffer: memoryview, /) -> int: ...


class Writer(Protocol):
    async def write(self, data: Data, /) -> int: ...

    async def skip(self, length: int, /) -> None:
        """Leaves a hole."""


class Side(Protocol):
    """Errors are OSError, with the path."""

    async def stat(self, path: str, *, follow: bool) -> os.stat_result: ...

    async def entries(self, path: str) -> list[tuple[str, os.stat_result]]: ...

    async def readlink(self, path: str) -> str: ...

    async def read_files(self, paths: Sequence[str]) -> Sequence[Data]: ...

    def reading(self, path: str) -> AbstractAsyncContextManager[Reader]: ...

    async def write_files(self, files: Mapping[str, Data]) -> None:
        """Creates the files, durably, for their owner alone."""

    def writing(self, path: str) -> AbstractAsyncContextManager[Writer]:
        """Likewise, for one file of any length."""

    async def symlink(self, target: str, path: str) -> None: ...

    async def mkdir(self, path: str) -> None:
        """For its owner alone."""

    async def keep_attributes(self, path: str, source: os.stat_result) -> None: ...

    async def rename(self, path: str, to: str) -> None: ...

    async def remove(self, path: str) -> None: ...

    async def sync(self, directory: str) -> None:
        """Makes the directory's names durable."""


async def look_up(side: Side, path: str, *, follow: bool) -> os.stat_result | None:
    try:
        return await side.stat(path, follow=follow)
    except FileNotFoundError:
        return None


def kept_mode(source: os.stat_result) -> int:
    # The copy has a new owner, whose rights a set-ID bit would hand to whoever runs it.
    return source.st_mode & 0o1777
