"""Copies files and symbolic links, each to a place that has been checked."""

import asyncio
import os
import posixpath
import secrets
import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from emberfs.cli.files.progress import Tally
from emberfs.cli.files.session import Failures, is_fatal
from emberfs.cli.files.side import Side

PIECE_BYTES = 4 << 20
CLEAN_UP_SECONDS = 5.0
_ZEROS = bytes(PIECE_BYTES)


@dataclass(frozen=True, slots=True)
class Item:
    side: Side
    """The source's."""
    source: str
    found: os.stat_result
    target: str
    replaces: bool = False
    contents_only: bool = False
    """The target is a directory that stays as it is, but for what is put into it."""


class Transfer:
    def __init__(self, to: Side, tally: Tally, failures: Failures) -> None:
        self._to = to
        self._tally = tally
        self._failures = failures

    async def copy_one(self, item: Item) -> None:
        with self._failures.noted():
            async with self._placing([item], [_aside(item)]) as (path,):
                if stat.S_ISLNK(item.found.st_mode):
                    await self._to.symlink(await item.side.readlink(item.source), path)
                else:
                    await self._stream(item, path)

    async def copy_batch(self, items: Sequence[Item]) -> None:
        """Small files from one side."""
        try:
            contents = await items[0].side.read_files([item.source for item in items])
            paths = [_aside(item) if item.replaces else item.target for item in items]
            async with self._placing(items, paths):
                await self._to.write_files(dict(zip(paths, contents, strict=True)))
            self._tally.copied_bytes += sum(map(len, contents))
        except OSError as error:
            if is_fatal(error):
                raise
            # Alone, the good ones get through, and each bad one gets its own line.
            for item in items:
                await self.copy_one(item)

    async def _stream(self, item: Item, path: str) -> None:
        buffer = bytearray(PIECE_BYTES if item.found.st_size >= 1 << 16 else 1 << 16)
        view = memoryview(buffer)
        hole_bytes = 0
        async with item.side.reading(item.source) as reader, self._to.writing(path) as writer:
            while length := await reader.readinto(view):
                if length == PIECE_BYTES and buffer == _ZEROS:
                    hole_bytes += length
                else:
                    if hole_bytes:
                        await writer.skip(hole_bytes)
                        hole_bytes = 0
                    await writer.write(view[:length])
                self._tally.copied_bytes += length
            if hole_bytes:
                await writer.skip(hole_bytes)

    @asynccontextmanager
    async def _placing(
        self, items: Sequence[Item], paths: Sequence[str]
    ) -> AsyncIterator[Sequence[str]]:
        """The body makes `paths`. They then become the targets, or are removed again."""
        try:
            yield paths
            outcomes = await asyncio.gather(*map(self._place, items, paths), return_exceptions=True)
            for outcome in outcomes:
                if outcome:
                    raise outcome
        except BaseException as error:
            if isinstance(error, OSError) and error.filename in paths:
                error.filename = items[paths.index(error.filename)].target
                error.filename2 = None
            await self._discard(paths)
            raise
        self._tally.copied_files += len(items)

    async def _place(self, item: Item, path: str) -> None:
        await self._to.keep_attributes(path, item.found)
        if path != item.target:
            await self._to.rename(path, item.target)

    async def _discard(self, paths: Sequence[str]) -> None:
        removing = asyncio.gather(*map(self._to.remove, paths), return_exceptions=True)
        await asyncio.wait([removing], timeout=CLEAN_UP_SECONDS)


def _aside(item: Item) -> str:
    return posixpath.join(posixpath.dirname(item.target), f".emberfs-cp-{secrets.token_hex(8)}")
