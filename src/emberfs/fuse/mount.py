"""Mounting. This module loads without libfuse, so that it can say what is missing."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import uvloop

from emberfs.errors import SetupError
from emberfs.fuse.mountpoint import check_device, check_directory
from emberfs.fuse.options import MountOptions


def run(
    mountpoint: Path,
    addresses: Sequence[str],
    token: str,
    options: MountOptions,
    on_ready: Callable[[str], None],
) -> None:
    """Serves the mount until it is unmounted or this process is told to end.

    Call it on the main thread. `on_ready` runs on the mount's loop, so it must not use the mount.
    It is given the address of the metrics, if they are served.
    """
    check_binding()
    check_device()
    path = check_directory(mountpoint)

    from emberfs.fuse.lifecycle import serve

    uvloop.run(serve(path, addresses, token, options, on_ready))


def check_binding() -> None:
    try:
        importlib.import_module("emberfs.fuse._libfuse")
    except ModuleNotFoundError:
        raise SetupError(
            "emberfs was built without libfuse; install the packages libfuse3-dev, fuse3 and"
            " pkg-config, then reinstall emberfs with pip's --no-cache-dir --force-reinstall"
        ) from None
    except ImportError as error:
        raise SetupError(f"cannot load libfuse ({error}); install the package fuse3") from None
