"""Checksums for the index entries that are not chunks."""

from emberfs.runtime.checksums import checksum


def seal(body: bytes) -> bytes:
    return checksum(body).to_bytes(4, "little") + body


def unseal(entry: bytes) -> bytes:
    """Empty if it is damaged."""
    return entry[4:] if seal(entry[4:]) == entry else b""
