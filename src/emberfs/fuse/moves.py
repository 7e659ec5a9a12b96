"""Helps the kernel rename a directory that another client has moved.

The kernel keeps one name for each directory, and moves it when a lookup finds the directory under
another parent. That takes a lock which a rename between directories already holds, so such a rename
fails with ESTALE. The kernel tries it once more, and while that attempt is still walking its paths,
we have another process look the directory up.
"""

import asyncio
import logging
import os
import subprocess
from collections import OrderedDict
from pathlib import Path

log = logging.getLogger(__name__)

ROOT = 1
MAX_DIRECTORIES = 65_536
MAX_THREADS = 1024
MAX_DEPTH = 2048
PATIENCE_SECONDS = 2.0

Place = tuple[int, bytes]
"""A parent and a name."""


class Moves:
    def __init__(self, mountpoint: Path) -> None:
        self.unsettled: dict[int, int] = {}
        """For each thread whose last lookup found a moved directory, that directory."""
        self._mountpoint = os.fsencode(mountpoint)
        self._places: OrderedDict[int, Place] = OrderedDict()
        self._directories: dict[Place, int] = {}

    def found(self, directory: int, place: Place, thread: int | None = None) -> None:
        """Notes where the kernel has been told that a directory is."""
        known = self._places.get(directory)
        if known == place and self._directories.get(place) == directory:
            self._places.move_to_end(directory)
            return
        if known:
            self._forget(directory)
            if known[0] != place[0] and thread is not None:
                self.unsettled[thread] = directory
                if len(self.unsettled) > MAX_THREADS:
                    del self.unsettled[next(iter(self.unsettled))]
        self._places[directory] = place
        self._directories[place] = directory
        if len(self._places) > MAX_DIRECTORIES:
            self._forget(next(iter(self._places)))

    def vacated(self, place: Place) -> None:
        """No directory is there any more, though the kernel may hold on to the one that was."""
        self._directories.pop(place, None)

    def renamed(self, source: Place, target: Place, *, exchange: bool) -> None:
        """By this mount, so the kernel moves the names itself."""
        moved, displaced = (self._directories.pop(place, None) for place in (source, target))
        if moved:
            self.found(moved, target)
        if displaced and exchange:
            self.found(displaced, source)

    async def settle(self, thread: int) -> None:
        if path := self._path(self.unsettled.pop(thread)):
            looking = asyncio.get_running_loop().run_in_executor(None, _look_up, path)
            # The waiting thread may hold a lock that the lookup needs.
            await asyncio.wait([looking], timeout=PATIENCE_SECONDS)

    def _path(self, directory: int) -> bytes | None:
        names: list[bytes] = []
        while directory != ROOT:
            # Places that were noted at different times can form a loop.
            if directory not in self._places or len(names) > MAX_DEPTH:
                return None
            directory, name = self._places[directory]
            names.append(name)
        return os.path.join(self._mountpoint, *reversed(names))

    def _forget(self, directory: int) -> None:
        place = self._places.pop(directory)
        if self._directories.get(place) == directory:
            del self._directories[place]


def _look_up(path: bytes) -> None:
    """Not in this process, which could never end if it were killed while waiting for itself."""
    try:
        subprocess.run([b"test", b"-L", path], env={"PATH": os.defpath}, check=False)
    except OSError as error:
        log.warning("cannot run `test`, so renaming a moved directory may fail: %s", error.strerror)
