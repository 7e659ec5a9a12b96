"""Loads pyverbs, of any release from 44 on, without its effect on logging."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, IntFlag
from functools import cache
from importlib.machinery import PathFinder
from types import SimpleNamespace

from emberfs.net.rdma.settings import RdmaError

SYSTEM_PACKAGES = "/usr/lib/python3/dist-packages"

_NAMES = {
    "addr": ("AHAttr", "GID", "GlobalRoute"),
    "cq": ("CompChannel", "CQ"),
    "device": ("Context",),
    "fork": ("is_fork_initialized",),
    "mr": ("MR",),
    "pd": ("PD",),
    "pyverbs_error": ("PyverbsError",),
    "qp": ("QP", "QPAttr", "QPCap", "QPInitAttr"),
    "wr": ("SendWR", "SGE"),
}

# The numbers are libibverbs's ABI, whereas pyverbs has moved its names for them.
RELIABLE_CONNECTION = 2
SIGNALED = 2
FORK_UNNEEDED = 2
GRH_REQUIRED = 1


class Access(IntFlag):
    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4


class Opcode(IntEnum):
    WRITE = 0
    READ = 4


@cache
def verbs() -> SimpleNamespace:
    """The names that emberfs uses, from all of pyverbs's modules. Raises RdmaError."""
    # pyverbs calls logging.basicConfig, which does nothing while the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        if not importlib.util.find_spec("pyverbs"):
            _adopt_system_package()
        found = SimpleNamespace(directory=importlib.import_module("pyverbs").__path__[0])
        for module, names in _NAMES.items():
            for name in names:
                setattr(found, name, getattr(importlib.import_module(f"pyverbs.{module}"), name))
    except (ImportError, AttributeError) as error:
        raise RdmaError(
            f"pyverbs cannot be loaded ({error})",
            "install release 44 or later, built for the installed libibverbs",
        ) from None
    finally:
        logging.root.removeHandler(placeholder)
    return found


def _adopt_system_package() -> None:
    """Only that one: with the folder on the path, its other packages would be found too."""
    spec = PathFinder.find_spec("pyverbs", [SYSTEM_PACKAGES])
    if not spec or not spec.loader:
        raise RdmaError("pyverbs is not installed", "run `apt install python3-pyverbs`")
    if not PathFinder.find_spec("pyverbs.base", spec.submodule_search_locations):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise RdmaError(
            f"the system's pyverbs is not built for Python {version}",
            "use the system's Python, or `pip install pyverbs`",
        )
    sys.modules["pyverbs"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


@contextmanager
def attempting(what: str, remedy: str) -> Iterator[None]:
    """Turns pyverbs's errors into RdmaError."""
    failure = verbs().PyverbsError
    try:
        yield
    except (failure, OSError) as error:
        raise RdmaError(f"cannot {what} ({error})", remedy) from None
