"""A disk as a directory: a format marker, the data files, an index and its journal."""

import asyncio
import fcntl
import os
import secrets
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import lmdb

from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import RpcError, SetupError
from emberfs.kv.lmdb_files import crashes_its_reader, sync_names
from emberfs.proto.common_pb2 import Code
from emberfs.runtime.worker import Workers
from emberfs.storage.data_files import DataFiles
from emberfs.storage.disk import FILE_BLOCKS, DiskFullError, Entries, Pieces
from emberfs.storage.index import Index
from emberfs.storage.journal import ROUND_BYTES, Commit, DamagedJournalError, Journal
from emberfs.storage.neighbours import Neighbours
from emberfs.storage.seals import seal, unseal

FORMAT = 2
MARKER = "emberfs-disk"
MIN_CAPACITY_BYTES = 16 << 20
HOST_RESERVE_BYTES = 256 << 20
"""Left free on the file system underneath: deleting needs room in the index and in the KV."""
JOURNALED_BYTES = 128 << 10
"""Up to this much, writing a commit's blocks twice costs less than a sync of the data files."""
IDLE_SECONDS = 0.1
"""After so long without a commit, the journal is emptied into the index."""
ROUND_KEY = b"\xffjournal"

_REFILL = "if the other replicas are healthy, empty the directory and it will be refilled"


class LocalDisk(DataFiles):
    def __init__(
        self,
        data_dir: Path,
        capacity_bytes: int | None,
        direct: bool = False,
        uring: bool = True,
    ) -> None:
        """Formats an empty directory. Without a capacity, it may fill its file system."""
        if capacity_bytes is not None and capacity_bytes < MIN_CAPACITY_BYTES:
            raise SetupError(
                f"a disk of {capacity_bytes} bytes is too small; give it 16MiB or more"
            )
        name = self._name = repr(str(data_dir))
        self._damage = ""
        self._failure: Exception | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._commit_edges = 0  # Beginnings and ends.
        self._cramped = False  # As `spare_blocks` last found the file system.
        try:
            with ExitStack() as opened:
                self._open(opened, data_dir, capacity_bytes, direct, uring)
                self._opened = opened.pop_all()
        except OSError as error:
            raise SetupError(f"cannot use {name} as a disk: {error.strerror or error}") from None
        except DiskFullError:
            raise SetupError(f"the file system of {name} is full; free some space") from None
        except lmdb.Error as error:
            raise SetupError(f"cannot open the index in {name} ({error}); {_REFILL}") from None
        except DamagedJournalError:
            raise SetupError(f"the journal in {name} is damaged; {_REFILL}") from None
        self._neighbours = Neighbours(data_dir)
        self._committer = Workers("commit")

    def _open(
        self, opened: ExitStack, path: Path, capacity_bytes: int | None, direct: bool, uring: bool
    ) -> None:
        index, journal = path / "index", path / "journal"
        self._directory = _claim(path)
        opened.callback(os.close, self._directory)
        if index.exists() and crashes_its_reader(index):
            raise SetupError(f"the index in {self._name} is damaged; {_REFILL}")
        host = os.statvfs(self._directory)
        host_bytes = host.f_blocks * host.f_frsize
        capacity_bytes = capacity_bytes or host_bytes
        self.capacity_blocks = capacity_bytes // BLOCK_BYTES
        # The map is only address space, and its file grows as it fills. With room for far more
        # entries than the disk has blocks, it never refuses a delete.
        self._index = Index(index, max(capacity_bytes, host_bytes) // 4 + (64 << 30))
        opened.callback(self._index.close)
        super().__init__(path, self.capacity_blocks, direct, uring)
        opened.callback(super().close)
        (sealed,) = self._index.get_many([ROUND_KEY])
        if not (stored := unseal(sealed or b"")) and sealed is not None:
            raise DamagedJournalError
        self._journal = Journal(journal, stored[:ROUND_BYTES])
        opened.callback(self._journal.close)
        sync_names(path)
        self._held = [os.open(each, os.O_PATH) for each in (index, journal, *self._paths)]
        for descriptor in self._held:
            opened.callback(os.close, descriptor)
        # Replaying makes a data file longer, which would hide that it had lost its end.
        sizes = zip(self._sizes(), array("Q", stored[ROUND_BYTES:]), strict=False)
        self._cut = {number for number, (now, then) in enumerate(sizes) if now < then}
        self._replay()

    def _replay(self) -> None:
        unsynced: list[Pieces] = []
        for commit in self._journal.recover():
            self._index.note(commit.entries)
            # Earlier pieces must not be written again: this commit may have reused their blocks.
            unsynced = [] if commit.synced else unsynced
            unsynced.append(commit.pieces)
        for pieces in unsynced:
            self._write(pieces)
        with suppress(DiskFullError):  # Deletes can still go to the journal, and make room.
            self._save({})

    def _sizes(self) -> list[int]:
        return [os.fstat(file).st_size for file in self._buffered]

    def reaches(self, block: int) -> bool:
        return block // FILE_BLOCKS not in self._cut and super().reaches(block)

    def spare_blocks(self) -> int:
        host = os.statvfs(self._directory)
        reserve = min(HOST_RESERVE_BYTES, host.f_blocks * host.f_frsize // 8)
        spare_bytes = max(host.f_bavail * host.f_frsize - reserve, 0)
        self._cramped = not spare_bytes
        # Each promises room before it uses it, and sees nothing of the others' promises.
        return spare_bytes // (1 + self._neighbours.count()) // BLOCK_BYTES

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if self._damage:
            raise SetupError(self._damage)
        # A deleted file goes on taking writes and syncs, and keeps none of them past this process.
        if not all(os.fstat(file).st_nlink for file in self._held):
            raise SetupError(
                f"files of the disk in {self._name} were deleted while it was in use; "
                "start its service again, and it will be refilled"
            )

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            return self._index.get_many(keys)
        except lmdb.Error as error:
            raise self._unreadable(error) from error

    def scan(self, begin: bytes, end: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        try:
            return self._index.scan(begin, end, limit)
        except lmdb.Error as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: lmdb.Error) -> RpcError:
        self._damage = f"the index in {self._name} is damaged ({error}); {_REFILL}"
        return RpcError(Code.UNAVAILABLE, self._damage)

    async def commit(self, entries: Entries, pieces: Pieces = ()) -> None:
        self._commit_edges += 1
        try:
            await self._committer.run(self._unless_failed, self._commit, entries, pieces)
        finally:
            self._commit_edges += 1
        self.check()  # Here, since the thread would wait for the GIL after each system call.
        if not self._idle_timer:
            self._watch_for_idleness()

    def _watch_for_idleness(self) -> None:
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(IDLE_SECONDS, self._save_if_idle, self._commit_edges)

    def _save_if_idle(self, edges_then: int) -> None:
        self._idle_timer = None
        if self._commit_edges != edges_then:
            self._watch_for_idleness()
        else:
            self._committer.run(self._save_quietly)

    def _save_quietly(self, last: bool = False) -> None:
        with suppress(DiskFullError, OSError):  # `check` reports a failure.
            if last or self._journal.used_bytes:
                self._unless_failed(self._save, {}, last)

    def _unless_failed(self, work: Callable[..., None], *arguments: object) -> None:
        """After a failed sync the next would pass, and the journal's copy would be dropped."""
        if self._failure:
            raise self._failure
        try:
            work(*arguments)
        except OSError as error:
            self._failure = error
            raise

    def _commit(self, entries: Entries, pieces: Pieces) -> None:
        self._write(pieces)
        large = sum(len(buffer) for _, buffers in pieces for buffer in buffers) > JOURNALED_BYTES
        if large:
            self._sync()
        if self._journal.append(Commit(entries, () if large else pieces, synced=large)):
            self._index.note(entries)
            # A whole round may need more than the index's headroom, and would then block deletes.
            if self._cramped:
                with suppress(DiskFullError):
                    self._save({})
        else:
            self._save(entries)

    def _save(self, entries: Entries, last: bool = False) -> None:
        """Puts the journal's round and these entries into the index, and begins the next round."""
        self._sync()
        name = b"" if last else secrets.token_bytes(ROUND_BYTES)
        value = None if last else seal(name + array("Q", self._sizes()).tobytes())
        self._index.save({**entries, ROUND_KEY: value})
        self._journal.begin(name)

    def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._committer.close()
        if not self._damage:
            self._save_quietly(last=True)
        self._neighbours.close()
        self._opened.close()


def _claim(path: Path) -> int:
    """Locks the directory and makes sure that it is a disk of ours. Returns its descriptor."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _check_format(path)
    except BlockingIOError:
        os.close(directory)
        raise SetupError(
            f"{str(path)!r} is in use by another storage service; stop it or choose another"
        ) from None
    except SetupError:
        os.close(directory)
        raise
    return directory


def _check_format(path: Path) -> None:
    name, marker = repr(str(path)), path / MARKER
    others = set(os.listdir(path)) - {"lost+found", MARKER}
    words = marker.read_bytes().split() if marker.exists() else []
    # Format 1 lacks only the journal. It is overwritten in place, so no crash leaves it empty.
    if (not words and not others) or words == [b"format", b"1"]:
        with marker.open("r+" if words else "w") as file:
            file.write(f"format {FORMAT}\n")
            file.flush()
            os.fsync(file.fileno())
        sync_names(path)
    elif len(words) != 2 or words[0] != b"format" or not words[1].isdigit():
        raise SetupError(f"{name} holds something other than an emberfs disk; choose an empty one")
    elif int(words[1]) > FORMAT:
        raise SetupError(
            f"{name} has disk format {int(words[1])}, and this release reads up to {FORMAT}; "
            "upgrade emberfs"
        )
