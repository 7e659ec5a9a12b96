"""A disk as a directory: a format marker, an LMDB index and the data files."""

import fcntl
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import lmdb

from emberfs.chunk import BLOCK_BYTES
from emberfs.errors import RpcError, SetupError
from emberfs.kv.lmdb_files import Headroom, crashes_its_reader, sync_names
from emberfs.proto.common_pb2 import Code
from emberfs.runtime.worker import Workers
from emberfs.storage.data_files import FULL, DataFiles
from emberfs.storage.disk import DiskFullError
from emberfs.storage.neighbours import Neighbours

FORMAT = 1
MARKER = "emberfs-disk"
MIN_CAPACITY_BYTES = 16 << 20
HOST_RESERVE_BYTES = 256 << 20
"""Left free on the file system underneath: deleting needs room in the index and in the KV."""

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
        index = data_dir / "index"
        try:
            self._directory = _claim(data_dir)
            if index.exists() and crashes_its_reader(index):
                raise SetupError(f"the index in {name} is damaged; {_REFILL}")
            host = os.statvfs(self._directory)
            capacity_bytes = capacity_bytes or host.f_blocks * host.f_frsize
            self.capacity_blocks = capacity_bytes // BLOCK_BYTES
            # The map is only address space, and its file grows as it fills. With room for far more
            # entries than the disk has blocks, it never refuses a delete.
            self._index = lmdb.open(
                str(index),
                subdir=False,
                map_size=max(capacity_bytes, host.f_blocks * host.f_frsize) // 4 + (64 << 30),
                mode=0o600,
                readahead=False,
            )
            # A process that died may have left a commit in the page cache only.
            self._index.sync(True)
            super().__init__(data_dir, self.capacity_blocks, direct, uring)
            sync_names(data_dir)
            self._held = [os.open(path, os.O_PATH) for path in (index, *self._paths)]
        except OSError as error:
            raise SetupError(f"cannot use {name} as a disk: {error.strerror}") from None
        except lmdb.Error as error:
            raise SetupError(f"cannot open the index in {name} ({error}); {_REFILL}") from None
        self._damage = ""
        self._headroom = Headroom(index)
        self._neighbours = Neighbours(data_dir)
        self._committer = Workers("commit")

    def spare_blocks(self) -> int:
        host = os.statvfs(self._directory)
        reserve = min(HOST_RESERVE_BYTES, host.f_blocks * host.f_frsize // 8)
        spare_bytes = max(host.f_bavail * host.f_frsize - reserve, 0)
        # Each promises room before it uses it, and sees nothing of the others' promises.
        return spare_bytes // (1 + self._neighbours.count()) // BLOCK_BYTES

    def check(self) -> None:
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
            with self._index.begin() as txn:
                return list(map(txn.get, keys))
        except lmdb.Error as error:
            raise self._unreadable(error) from error

    def scan(self, begin: bytes, end: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        try:
            with self._index.begin() as txn:
                cursor = txn.cursor()
                if not cursor.set_range(begin):
                    return []
                rows = itertools.takewhile(lambda row: row[0] < end, cursor)
                return list(itertools.islice(rows, limit))
        except lmdb.Error as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: lmdb.Error) -> RpcError:
        self._damage = f"the index in {self._name} is damaged ({error}); {_REFILL}"
        return RpcError(Code.UNAVAILABLE, self._damage)

    async def commit(self, entries: Mapping[bytes, bytes | None]) -> None:
        await self._committer.run(self._commit, entries)

    def _commit(self, entries: Mapping[bytes, bytes | None]) -> None:
        try:
            with self._index.begin(write=True) as txn:
                self._headroom.keep(self._index.info()["last_pgno"])
                # One call, since each gives up the GIL and has to win it back from the loop.
                txn.cursor().putmulti([(k, v) for k, v in entries.items() if v is not None])
                for key, value in entries.items():
                    if value is None:
                        txn.delete(key)
        except lmdb.Error as error:
            full = isinstance(error, lmdb.DiskError | lmdb.MapFullError)
            if full or any(os.strerror(number) in str(error) for number in FULL):
                raise DiskFullError from error
            raise OSError(f"the index cannot be written: {error}") from error
        self.check()

    def close(self) -> None:
        self._committer.close()
        super().close()
        self._index.close()
        self._neighbours.close()
        for descriptor in (*self._held, self._directory):
            os.close(descriptor)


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
    if not words and not others:
        with marker.open("w") as file:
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
