"""emberfs: a distributed file system for AI training and inference.

`emberfs.connect()` returns a blocking client; `emberfs.aio.connect()` one for asyncio.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from emberfs.client.api.ranges import RangeError
    from emberfs.client.api.values import DirEntry, Layout
    from emberfs.client.blocking.client import Client, connect
    from emberfs.client.blocking.file import File
    from emberfs.client.blocking.text import TextFile
    from emberfs.client.trace import Trace, trace

__all__ = [
    "Client",
    "DirEntry",
    "File",
    "Layout",
    "RangeError",
    "TextFile",
    "Trace",
    "connect",
    "trace",
]

# Loaded on first use, since every service and command imports this package too.
_HOMES = {
    "Client": "blocking.client",
    "DirEntry": "api.values",
    "File": "blocking.file",
    "Layout": "api.values",
    "RangeError": "api.ranges",
    "TextFile": "blocking.text",
    "Trace": "trace",
    "connect": "blocking.client",
    "trace": "trace",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "aio":
            return import_module("emberfs.aio")
        if name not in _HOMES:
            raise AttributeError(f"module 'emberfs' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"emberfs.client.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
