"""Checks of what a storage service needs from its host."""

import resource
from collections.abc import Iterator

from emberfs.admin.doctor.finding import Finding, examine
from emberfs.errors import SetupError

ENOUGH_FILES = 4096


def check_host() -> Iterator[Finding]:
    yield examine("io_uring", _io_uring)
    yield examine("open files", _open_files)
    yield examine("file size", _file_size)
    yield examine("address space", _address_space)


def _io_uring() -> str:
    try:
        from emberfs.storage._uring import Ring

        Ring().close()
    except ImportError:
        raise SetupError(
            "emberfs has no liburing, so disks are read by threads; "
            "install liburing-dev and pkg-config, then reinstall emberfs"
        ) from None
    except OSError as error:
        raise SetupError(
            f"the kernel refuses it ({error.strerror}), so disks are read by threads; "
            "allow it in the sysctl kernel.io_uring_disabled or the container's seccomp profile"
        ) from None
    return "available"


def _open_files() -> str:
    # The hard limit, since a service raises its own to that.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < ENOUGH_FILES:
        raise SetupError(
            f"a service may open only {limit}, and each client takes two; "
            "raise the hard limit, with LimitNOFILE in systemd or --ulimit nofile in Docker"
        )
    return f"up to {limit:,}"


def _file_size() -> str:
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        raise SetupError(
            f"a file may have only {limit >> 20:,} MiB, and a disk's data files grow past that; "
            "lift the limit, with `ulimit -f unlimited` or LimitFSIZE in systemd"
        )
    return "unlimited"


def _address_space() -> str:
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        raise SetupError(
            f"a process may map only {limit >> 20:,} MiB, and a service maps its whole index; "
            "lift the limit, with `ulimit -v unlimited` or LimitAS in systemd"
        )
    return "unlimited"
