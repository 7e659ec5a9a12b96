"""CRC32C, for code that may not import the runtime."""

from emberfs.runtime.checksums import checksum as crc32c

__all__ = ["crc32c"]
