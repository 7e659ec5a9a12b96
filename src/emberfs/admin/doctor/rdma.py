"""Checks of everything between this process and its RDMA port."""

import asyncio
import ctypes
from collections.abc import Iterator

from emberfs.admin.doctor.finding import Finding, Verdict, examine
from emberfs.errors import SetupError
from emberfs.net.rdma import limits, ports
from emberfs.net.rdma.answering import Gateway
from emberfs.net.rdma.binding import verbs
from emberfs.net.rdma.settings import Mode, RdmaError, Settings
from emberfs.runtime import Runtime


def check_rdma() -> Iterator[Finding]:
    try:
        settings = Settings.from_environment()
    except SetupError:
        yield examine("transport", lambda: Settings.from_environment().mode, Verdict.FAILED)
        return
    if settings.mode == Mode.TCP:
        yield Finding("transport", Verdict.OK, "tcp, as EMBERFS_TRANSPORT says")
        return
    missing = Verdict.FAILED if settings.mode == Mode.RDMA else Verdict.WARNING
    # The binding first: it may bring a later libibverbs, which the system's would shadow.
    findings = [examine("RDMA binding", _binding, missing)]
    findings.insert(0, examine("RDMA library", _library, missing))
    # Each of these needs the one before it, whose remedy it would only repeat.
    for check, look in (
        ("RDMA device", lambda: ", ".join(ports.find_devices(settings))),
        ("RDMA port", lambda: _active_ports(settings)),
        ("RDMA GID", lambda: _gid(settings)),
    ):
        findings.append(examine(check, look, missing))
        if findings[-1].remedy:
            break
    yield from findings
    yield examine("RDMA memlock", _memlock)  # Whether a low one is too low shows below.
    if not any(finding.remedy for finding in findings):
        yield examine("transport", lambda: f"rdma on {asyncio.run(_rehearse())}", missing)
    elif settings.mode == Mode.AUTO:
        yield Finding("transport", Verdict.OK, "tcp, since RDMA is not available")


def _library() -> str:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        raise RdmaError(
            "libibverbs is not installed", "run `apt install libibverbs1 ibverbs-providers`"
        ) from None
    return "libibverbs.so.1"


def _binding() -> str:
    return str(verbs().directory)


def _active_ports(settings: Settings) -> str:
    active = ports.find_active_ports(settings)
    return "active: " + ", ".join(f"{device} port {number}" for device, number in active)


def _gid(settings: Settings) -> str:
    port = ports.find_port(settings)
    return f"{port} is {port.gid.ipv4_mapped or port.gid}"


def _memlock() -> str:
    limit = limits.memlock_bytes()
    if limit is None:
        return "unlimited"
    if limit < limits.FULL_MEMLOCK_BYTES:
        cause = f"the limit of {limit >> 10:,} KiB leaves RDMA small buffers at best"
        raise RdmaError(cause, limits.MEMLOCK_REMEDY)
    return f"{limit >> 20:,} MiB"


async def _rehearse() -> str:
    return Gateway(Runtime()).rehearse()
