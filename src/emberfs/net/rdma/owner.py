"""The lifetime of verbs objects.

A forked child shares its parent's handle on the device, so a finalizer that ran there would destroy
the parent's queue pairs. So nothing is left to finalizers, and only its maker closes anything.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol, TypeVar

_kept: set[object] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # Else it would be emptied at exit.


class _Closable(Protocol):
    def close(self) -> object: ...


ClosableT = TypeVar("ClosableT", bound=_Closable)


def keep_for_ever(thing: object) -> None:
    _kept.add(thing)


class Owner:
    """Closes what it was given, last first."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._steps = ExitStack()
        _kept.add(self._steps)

    def add(self, thing: ClosableT) -> ClosableT:
        self._steps.callback(thing.close)
        return thing

    def on_close(self, step: Callable[[], object]) -> None:
        self._steps.callback(step)

    def close(self) -> None:
        if self._process == os.getpid():
            self._steps.close()
            _kept.discard(self._steps)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()
