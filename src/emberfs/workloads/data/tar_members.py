"""The regular files in a tar archive: ustar, GNU or pax.

The tarfile module is too slow for every read, and takes some cut archives for whole ones.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emberfs.workloads.data.errors import DatasetError, refuse_compressed, truncated

BLOCK_BYTES = 512

_ZEROS = bytes(BLOCK_BYTES)
_MAX_EXTENSION_BYTES = 16 << 20
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"
_EXTENSIONS = b"LKxXg"


class Member(NamedTuple):
    name: str
    first_header_offset: int
    data_offset: int
    size_bytes: int


def members(
    read: Callable[[int, int], bytes], archive: str, offset: int, end: int, *, whole: bool
) -> Iterator[Member]:
    """Those from `offset` to `end`, through read(offset, length). A `whole` archive has an end."""
    first, ended = offset, False
    extended: dict[bytes, bytes] = {}
    while offset < end:
        header = read(offset, min(BLOCK_BYTES, end - offset))
        data_offset = offset + BLOCK_BYTES
        # Reading on after the end marker finds the samples of archives that were joined with cat.
        if header == _ZEROS or (ended and not any(header)):
            first = offset = data_offset
            ended = True
            continue
        ended = False
        try:
            size = _size_in(header)
            if (kind := header[156]) not in _EXTENSIONS:
                size = 0 if kind in _WITHOUT_DATA else _natural(extended.get(b"size"), size)
            if data_offset + size <= end and kind in b"LxX":
                extended |= _extension(kind, read, data_offset, size)
        except ValueError:
            if not offset:
                refuse_compressed(archive, header)
            if len(header) < BLOCK_BYTES:
                raise truncated(archive, offset, "it ends within the tar header") from None
            raise DatasetError(
                f"{archive!r} has no valid tar header at offset {offset}; "
                "check that it is a tar file, or copy it again"
            ) from None
        name = (extended.get(b"path") or _name_in(header)).decode(errors="surrogateescape")
        if data_offset + size > end:
            raise truncated(archive, offset, f"it ends within the member {name!r}")
        if kind == ord("S") or any(key.startswith(b"GNU.sparse.") for key in extended):
            raise DatasetError(
                f"{archive!r} has a sparse member at offset {offset}; pack it without --sparse"
            )
        if kind in _REGULAR and not name.endswith("/"):
            yield Member(name, first, data_offset, size)
        offset = data_offset + size + -size % BLOCK_BYTES
        if kind not in _EXTENSIONS:
            first, extended = offset, {}
    if whole and not ended:
        raise truncated(archive, end, "it ends without tar's end marker")


def _size_in(header: bytes) -> int:
    # The checksum counts its own field as spaces. Adler-32's low half sums up to 256 bytes, fast.
    total = 8 * ord(" ")
    for part in (header[:148], header[156:412], header[412:]):
        total += zlib.adler32(part, 0) & 0xFFFF
    if len(header) < BLOCK_BYTES or total != _octal(header[148:156]):
        raise ValueError
    return int.from_bytes(header[125:136]) if header[124] == 0x80 else _octal(header[124:136])


def _name_in(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    # GNU's format, whose magic number differs, keeps times where the prefix would be.
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extension(
    kind: int, read: Callable[[int, int], bytes], offset: int, size: int
) -> dict[bytes, bytes]:
    if size > _MAX_EXTENSION_BYTES:
        raise ValueError
    data = read(offset, size)
    if kind == ord("L"):
        return {b"path": data.partition(b"\0")[0]}
    records, start = {}, 0
    while start < size and data[start]:
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if not space < stop <= size:
            raise ValueError
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        records[key], start = value, stop
    return records


def _octal(field: bytes) -> int:
    return _natural(field.partition(b"\0")[0].strip(), 0, base=8)


def _natural(digits: bytes | None, default: int, base: int = 10) -> int:
    if digits and not digits.isdigit():
        raise ValueError
    return int(digits, base) if digits else default
