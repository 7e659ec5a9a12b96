"""A dump's file: a first line, blocks of rows, and the SHA-256 of all that. See docs/backup.md."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from struct import Struct
from struct import error as StructError
from typing import BinaryIO

from google.protobuf.message import DecodeError

from emberfs.errors import SetupError
from emberfs.manager import state
from emberfs.meta import keys, schema
from emberfs.proto.meta_records_pb2 import DumpHeader

FORMAT = 1
BLOCK_ROWS = 2000
BLOCK_BYTES = 1 << 20
"""A block takes no further row beyond either, so that it fits one transaction."""

_MAGIC = b"emberfs dump, format "
_MAX_BLOCK_BYTES = 2 * BLOCK_BYTES
_BLOCK = Struct(">BI")
_ROW = Struct(">HI")

Rows = list[tuple[bytes, bytes]]


class Part(IntEnum):
    HEADER = 1
    MANAGER = 2
    META = 3
    END = 4


@dataclass(frozen=True, slots=True)
class Summary:
    header: DumpHeader
    inodes: int
    digest: bytes


def pack_row(key: bytes, value: bytes) -> bytes:
    return _ROW.pack(len(key), len(value)) + key + value


class Writer:
    def __init__(self, file: BinaryIO, header: DumpHeader) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._write(b"%b%d\n" % (_MAGIC, FORMAT))
        self._block(Part.HEADER, header.SerializeToString())

    def add(self, part: Part, rows: Rows) -> None:
        packed: list[bytes] = []
        size_bytes = 0
        for row in rows:
            packed.append(pack_row(*row))
            size_bytes += len(packed[-1])
            if len(packed) == BLOCK_ROWS or size_bytes >= BLOCK_BYTES:
                self._block(part, b"".join(packed))
                packed, size_bytes = [], 0
        if packed:
            self._block(part, b"".join(packed))

    def finish(self) -> bytes:
        self._block(Part.END, b"")
        self._file.write(digest := self._digest.digest())
        return digest

    def _block(self, part: Part, body: bytes) -> None:
        compressed = zlib.compress(body, 1)
        self._write(_BLOCK.pack(part, len(compressed)) + compressed)

    def _write(self, data: bytes) -> None:
        self._digest.update(data)
        self._file.write(data)


class Reader:
    """Nothing that it gives is vouched for until `blocks` has ended without an error."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._digest = hashlib.sha256()
        file.seek(0)
        self._digest.update(line := file.readline(len(_MAGIC) + 10))
        version = line.removeprefix(_MAGIC).removesuffix(b"\n")
        if not (line.startswith(_MAGIC) and version.isdigit()):
            raise SetupError(f"{name} is not a dump; name a file that `emberfs dump` wrote")
        if int(version) > FORMAT:
            raise self._too_new()
        part, body = self._block()
        try:
            self.header = DumpHeader.FromString(body)
        except DecodeError:
            raise self._damaged() from None
        if part != Part.HEADER:
            raise self._damaged()
        if self.header.manager_format > state.FORMAT or self.header.meta_format > schema.FORMAT:
            raise self._too_new()

    @property
    def digest(self) -> bytes:
        return self._digest.digest()

    def blocks(self) -> Iterator[tuple[Part, Rows]]:
        while (block := self._block())[0] != Part.END:
            part, body = block
            if part not in (Part.MANAGER, Part.META):
                raise self._damaged()
            yield Part(part), self._rows(body)
        if self._file.read(self._digest.digest_size + 1) != self.digest:
            raise self._damaged()

    def _rows(self, body: bytes) -> Rows:
        rows, at = [], 0
        try:
            while at < len(body):
                key_bytes, value_bytes = _ROW.unpack_from(body, at)
                middle = at + _ROW.size + key_bytes
                rows.append((body[at + _ROW.size : middle], body[middle : middle + value_bytes]))
                at = middle + value_bytes
        except StructError:
            raise self._damaged() from None
        return rows

    def _block(self) -> tuple[int, bytes]:
        part, size_bytes = _BLOCK.unpack(self._read(_BLOCK.size))
        if size_bytes > _MAX_BLOCK_BYTES:
            raise self._damaged()
        stream = zlib.decompressobj()
        try:
            body = stream.decompress(self._read(size_bytes), _MAX_BLOCK_BYTES)
        except zlib.error:
            raise self._damaged() from None
        if not stream.eof:
            raise self._damaged()
        return part, body

    def _read(self, size_bytes: int) -> bytes:
        if len(data := self._file.read(size_bytes)) < size_bytes:
            raise self._damaged()
        self._digest.update(data)
        return data

    def _damaged(self) -> SetupError:
        return SetupError(f"{self._name} is damaged or cut short; use another copy or dump")

    def _too_new(self) -> SetupError:
        return SetupError(f"{self._name} has a format of a later release; upgrade emberfs")


def may_be_dump(path: Path) -> bool:
    """Whether it begins as one does. A damaged one may, and so does an empty file."""
    with path.open("rb") as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)))


def verify(file: BinaryIO, name: str) -> Summary:
    reader = Reader(file, name)
    inodes, key_bytes = 0, len(keys.inode(0))
    for part, rows in reader.blocks():
        if part == Part.META:
            inodes += sum(len(key) == key_bytes and key.startswith(b"i") for key, _ in rows)
    return Summary(reader.header, inodes, reader.digest)
