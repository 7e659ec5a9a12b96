"""An open device, and the memory that is registered with it."""

import ctypes
import errno
import mmap
import os
import threading
from dataclasses import dataclass
from typing import Any

from emberfs.net.rdma import limits
from emberfs.net.rdma.binding import FORK_UNNEEDED, Access, attempting, verbs
from emberfs.net.rdma.owner import Owner, keep_for_ever
from emberfs.net.rdma.ports import Port, find_port
from emberfs.net.rdma.settings import RdmaError, Settings

MAX_READS = 16
CHECK_HOST = "run `emberfs doctor`"

_MADV_WIPEONFORK = 18
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_devices: dict[tuple[int, Settings], "Device"] = {}
_no_fork = threading.RLock()


@dataclass(frozen=True, slots=True)
class Region:
    view: memoryview
    address: int
    local_key: int
    remote_key: int

    def slot(self, number: int, size_bytes: int) -> memoryview:
        start = number * limits.SLOT_BYTES
        return self.view[start : start + size_bytes]


def address_of(writable: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))


def open_device(settings: Settings) -> "Device":
    """One for each process, which stays open. Raises RdmaError."""
    key = os.getpid(), settings
    if key not in _devices:
        _devices[key] = Device(find_port(settings))
    return _devices[key]


def moved_bytes() -> int:
    """Of the payloads that this process has read or written as a server."""
    return sum(device.moved_bytes for device in _devices.values())


class Device:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.pooled_bytes = 0
        self.lent_bytes = 0
        self.moved_bytes = 0
        self.resting_until = 0.0
        """Before then, on the monotonic clock, no queue pair is connected."""
        remedy = "install ibverbs-providers, and give this process access to /dev/infiniband"
        with attempting(f"open {port.device}", remedy):
            self.context = verbs().Context(name=port.device)
            abilities = self.context.query_device()
            # A queue pair must name one, even a caller's, which never posts anything.
            self.idle_queue = verbs().CQ(self.context, 1)
        keep_for_ever(self)
        self.reads: int = min(MAX_READS, abilities.max_qp_rd_atom, abilities.max_qp_init_rd_atom)

    def new_domain(self, owner: Owner) -> Any:
        with attempting(f"make a protection domain on {self.port.device}", CHECK_HOST):
            return owner.add(verbs().PD(self.context))

    def new_pool(self, owner: Owner, domain: Any, slots: int, access: Access) -> Region:
        """Zeroed memory of its own, so that it shows a peer nothing."""
        size_bytes = slots * limits.SLOT_BYTES
        if self.pooled_bytes + size_bytes > limits.MAX_POOLED_BYTES:
            raise RdmaError(
                f"this process has {limits.MAX_POOLED_BYTES >> 20} MiB of RDMA buffers already",
                "let its threads share one client",
            )
        with attempting("map memory for RDMA", "free some memory"):
            memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
            # Else a fork would copy it, or before Linux 5.12 leave the card with the child's pages.
            # With MADV_DONTFORK, a child's finalizer would unmap whatever has taken its place.
            memory.madvise(_MADV_WIPEONFORK)
        owner.on_close(lambda: memory.madvise(mmap.MADV_DONTNEED))
        region = self._register(owner, domain, memoryview(memory), access)
        self._count(owner, pooled_bytes=size_bytes)
        return region

    def lend(self, owner: Owner, domain: Any, view: memoryview) -> Region:
        """Lets the peer of this domain write into a caller's own memory, but not read it."""
        if verbs().is_fork_initialized() != FORK_UNNEEDED:
            raise RdmaError(
                "this kernel cannot fork safely with registered memory", "use Linux 5.12 or later"
            )
        limit = limits.memlock_bytes()
        if limit is not None and self.lent_bytes + len(view) > limit // 2:
            raise _over_limit(len(view), limit)  # The other half is for new connections.
        with _no_fork:
            region = self._register(owner, domain, view, Access.LOCAL_WRITE | Access.REMOTE_WRITE)
            # Once anything has called ibv_fork_init, as NCCL does, registering hides these pages
            # from children, with whatever else lies in them. This kernel has no need of that.
            skipped = region.address % mmap.PAGESIZE
            _madvise(region.address - skipped, skipped + len(view), mmap.MADV_DOFORK)
        self._count(owner, lent_bytes=len(view))
        return region

    def _register(self, owner: Owner, domain: Any, view: memoryview, access: Access) -> Region:
        address = address_of(view)
        owner.on_close(lambda: view)  # The memory must outlast its registration.
        try:
            region = owner.add(verbs().MR(domain, len(view), int(access), address=address))
        except verbs().PyverbsError as error:
            limit = limits.memlock_bytes()
            if limit is not None and error.error_code in (errno.ENOMEM, errno.EPERM):
                raise _over_limit(len(view), limit) from None
            raise RdmaError(
                f"cannot register memory for RDMA ({os.strerror(error.error_code)})",
                "use memory that is not a mapped file, and leave some free",
            ) from None
        return Region(view, address, region.lkey, region.rkey)

    def _count(self, owner: Owner, pooled_bytes: int = 0, lent_bytes: int = 0) -> None:
        def add(sign: int) -> None:
            self.pooled_bytes += sign * pooled_bytes
            self.lent_bytes += sign * lent_bytes

        add(1)
        owner.on_close(lambda: add(-1))


def _over_limit(size_bytes: int, limit_bytes: int) -> RdmaError:
    return RdmaError(
        f"the memlock limit of {limit_bytes >> 10} KiB leaves no room to register "
        f"{size_bytes >> 10} KiB for RDMA",
        limits.MEMLOCK_REMEDY,
    )


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)
