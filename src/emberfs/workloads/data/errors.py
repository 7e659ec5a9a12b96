"""What can be wrong with a dataset's files."""

import re

_COMPRESSORS = {
    "gzip": rb"\x1f\x8b\x08",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "LZ4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
}


class DatasetError(ValueError):
    """A file is truncated, damaged, changed or of another format. The message names it."""


def truncated(name: str, offset: int, what: str) -> DatasetError:
    return DatasetError(f"{name!r} is truncated: {what} at offset {offset}; copy the file again")


def refuse_compressed(name: str, head: bytes) -> None:
    """For a file that has failed to parse, since sound data may also begin with these bytes."""
    for compressor, magic in _COMPRESSORS.items():
        if re.match(magic, head):
            raise DatasetError(
                f"{name!r} is compressed with {compressor}, which allows no random access; "
                "decompress it"
            )
