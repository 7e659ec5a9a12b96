"""The fsspec driver for ember:// URLs."""

from emberfs.workloads.filesystem.driver import EmberFileSystem

__all__ = ["EmberFileSystem"]
