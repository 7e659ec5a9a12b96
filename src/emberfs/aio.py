"""emberfs for asyncio: the calls of the blocking client, as coroutines."""

from emberfs.client.api.client import Client, connect
from emberfs.client.api.file import File
from emberfs.client.api.ranges import RangeError
from emberfs.client.api.values import DirEntry, Layout

__all__ = ["Client", "DirEntry", "File", "Layout", "RangeError", "connect"]
