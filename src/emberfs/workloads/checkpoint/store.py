"""A directory of checkpoints, as one process sees it: attempts, publication and pruning."""

import fcntl
import json
import logging
import operator
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from secrets import token_hex

from emberfs import Client, File
from emberfs.workloads.checkpoint.checks import CheckpointError, check_version

VERSION = 1
MARKER = ".emberfs-checkpoint"
"""Empty and locked while its attempt is written, and filled in just before publication."""
ATTEMPTS = ".emberfs-attempts"

_PUBLISHED_NAME = re.compile(r"step-([0-9]{8,})(\.[0-9]+)?")
_ATTEMPT_NAME = re.compile(r"[0-9a-f]{32}")

log = logging.getLogger("emberfs.checkpoint")


@dataclass(frozen=True, order=True)
class Published:
    sequence: int
    """The order of publication. Steps go back when a job resumes from an older one."""
    step: int
    path: str
    original: bool
    """As opposed to a copy, which somebody else made, and which is theirs to remove."""


@dataclass(frozen=True)
class Attempt:
    path: str
    inode: int
    marker: File


class Store:
    def __init__(self, fs: Client, root: str) -> None:
        self._fs = fs
        self._root = root
        self._attempts = posixpath.join(root, ATTEMPTS)

    def published(self) -> list[Published]:
        """Oldest first."""
        while True:
            listed = self._candidates()
            found = [each for path in listed if (each := self._describe(path, *listed[path]))]
            # One that went meanwhile was pruned for a newer one, which the listing may lack.
            if len(found) == len(listed) or self._candidates() == listed:
                return sorted(found)

    def begin(self) -> Attempt:
        self._fs.makedirs(self._attempts, exist_ok=True)
        with self._exclusive():
            self._clear_abandoned()
            path = self._new_attempt_path()
            self._fs.mkdir(path)
            inode = self._fs.stat(path).st_ino
            marker = self._fs.open(posixpath.join(path, MARKER), "xb")
            marker.flock(fcntl.LOCK_EX)
        return Attempt(path, inode, marker)

    def publish(self, attempt: Attempt, step: int, keep: int | None) -> str:
        with self._exclusive():
            self._check_intact(attempt, step)
            before = self.published()
            sequence = before[-1].sequence + 1 if before else 1
            record = {"version": VERSION, "step": step, "sequence": sequence}
            # This fails if the lock was ever lost, and so if anyone took the attempt for abandoned.
            with attempt.marker as marker:
                marker.write(json.dumps(record | {"inode": attempt.inode}).encode())
            path = self._move_into_place(attempt, step)
            for old in _expired(before, step, keep):
                with _housekeeping(old.path):
                    self._remove(old.path)
        return path

    def discard(self, attempt: Attempt) -> None:
        with suppress(OSError):
            attempt.marker.close()
        with _housekeeping(attempt.path):
            # The rename of a publication that timed out may yet take effect.
            self._remove(attempt.path)

    def clear_abandoned(self) -> int:
        if not self._fs.isdir(self._attempts):
            return 0
        with self._exclusive():
            return self._clear_abandoned()

    def _candidates(self) -> dict[str, tuple[int, int]]:
        """By path, the step and the inode."""
        try:
            entries = list(self._fs.scandir(self._root))
        except FileNotFoundError:
            return {}
        return {
            entry.path: (int(name[1]), entry.inode())
            for entry in entries
            if (name := _PUBLISHED_NAME.fullmatch(entry.name)) and entry.is_dir()
        }

    def _describe(self, path: str, step: int, inode: int) -> Published | None:
        marker = posixpath.join(path, MARKER)
        try:
            record = json.loads(self._fs.read_files([marker])[0])
            check_version(record, VERSION, marker)
            if record["step"] != step:
                return None
            sequence = operator.index(record["sequence"])
            return Published(sequence, step, path, original=record["inode"] == inode)
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            # Passing over it could resume from an older step, or from nothing, unnoticed.
            raise CheckpointError(
                f"{marker!r} is damaged; rename or remove its directory to go on without it"
            ) from None

    def _check_intact(self, attempt: Attempt, step: int) -> None:
        names = self._fs.listdir(attempt.path) if self._fs.isdir(attempt.path) else []
        if MARKER not in names:
            raise CheckpointError(
                f"step {step} was not saved: its directory was removed, as happens when rank 0 "
                "is cut off for longer than its session's lease; save it again"
            )
        if names == [MARKER]:
            raise CheckpointError(
                f"step {step} was not saved: its directory is empty; write to it with fs.open"
            )

    def _move_into_place(self, attempt: Attempt, step: int) -> str:
        path = first = posixpath.join(self._root, f"step-{step:08d}")
        numbers = count(1)
        while True:
            try:
                self._fs.rename(attempt.path, path, overwrite=False)
            except FileExistsError:
                path = f"{first}.{next(numbers)}"
            else:
                return path

    def _clear_abandoned(self) -> int:
        cleared = 0
        for name in filter(_ATTEMPT_NAME.fullmatch, self._fs.listdir(self._attempts)):
            path = posixpath.join(self._attempts, name)
            with _housekeeping(path):
                if not self._has_writer(path):
                    self._remove(path)
                    cleared += 1
        return cleared

    def _has_writer(self, path: str) -> bool:
        try:
            with self._fs.open(posixpath.join(path, MARKER), "rb") as marker:
                marker.flock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _remove(self, path: str) -> None:
        # A large tree goes in parts, and what is left of it must not pass for a checkpoint.
        doomed = self._new_attempt_path()
        self._fs.rename(path, doomed)
        self._fs.rmtree(doomed)

    def _new_attempt_path(self) -> str:
        return posixpath.join(self._attempts, token_hex(16))

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Covers the moments, at its start and its end, when a live attempt is not locked."""
        path = posixpath.join(self._attempts, "lock")
        # Another user may have made it, and reading is enough to lock.
        with self._fs.open(path, "rb" if self._fs.exists(path) else "ab") as lock:
            lock.flock(fcntl.LOCK_EX)
            yield


def _expired(before: list[Published], step: int, keep: int | None) -> list[Published]:
    """What the publication of `step` makes superfluous.

    Later steps stay until the job passes them: it may have started from scratch by mistake.
    """
    if keep is None:
        return []
    kept = {step}
    expired = []
    for each in reversed(before):
        if each.original and each.step <= step:
            if each.step in kept or len(kept) >= keep:
                expired.append(each)
            else:
                kept.add(each.step)
    return expired


@contextmanager
def _housekeeping(path: str) -> Iterator[None]:
    """Its failure must neither fail a save nor hide why one failed."""
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("could not remove %r (%s); the next save tries again", path, error)
