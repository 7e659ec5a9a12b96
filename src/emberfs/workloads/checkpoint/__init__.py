"""Checkpoints: a manager, and storage for `torch.distributed.checkpoint`."""

from importlib import import_module
from typing import TYPE_CHECKING

from emberfs.workloads.checkpoint.checks import CheckpointError, require_torch
from emberfs.workloads.checkpoint.manager import CheckpointManager

if TYPE_CHECKING:
    from emberfs.workloads.checkpoint.reader import CheckpointReader
    from emberfs.workloads.checkpoint.writer import CheckpointWriter

__all__ = ["CheckpointError", "CheckpointManager", "CheckpointReader", "CheckpointWriter"]

# These derive from classes of torch, which the manager does without.
_HOMES = {"CheckpointReader": "reader", "CheckpointWriter": "writer"}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_torch(name)
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
