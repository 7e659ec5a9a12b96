"""Finds a device, port and GID in sysfs, so that a host without any loads no library."""

import os
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path

from emberfs.net.rdma.settings import RdmaError, Settings

DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True, slots=True)
class Port:
    device: str
    number: int
    ethernet: bool
    gid_index: int
    gid: IPv6Address

    def __str__(self) -> str:
        return f"{self.device} port {self.number} GID {self.gid_index}"


def device_names() -> list[str]:
    try:
        return sorted(os.listdir(DEVICES))
    except OSError:
        return []


def find_devices(settings: Settings) -> list[str]:
    names = device_names()
    if not names:
        raise RdmaError(
            "this host has no RDMA device", "load the card's driver, or use EMBERFS_TRANSPORT=tcp"
        )
    if settings.device:
        wanted = [name for name in names if name.lower() == settings.device.lower()]
        if not wanted:
            raise RdmaError(
                f"this host has no RDMA device {settings.device!r}",
                f"set EMBERFS_RDMA_DEVICE to one of {', '.join(names)}",
            )
        names = wanted
    # iWARP connects only through its own manager, and EFA has no reliable connections.
    adapters = [name for name in names if _read(DEVICES / name / "node_type").endswith("CA")]
    if not adapters:
        raise RdmaError(
            f"{names[0]} is neither an InfiniBand nor a RoCE device", "use EMBERFS_TRANSPORT=tcp"
        )
    return adapters


def find_active_ports(settings: Settings) -> list[tuple[str, int]]:
    devices = find_devices(settings)
    states = {
        (device, number): _read(DEVICES / device / f"ports/{number}/state").rpartition(" ")[2]
        for device in devices
        for number in _numbers(DEVICES / device / "ports")
        if settings.port in (None, number)
    }
    if not states:
        raise RdmaError(
            f"{devices[0]} has no port {settings.port or 1}",
            "set EMBERFS_RDMA_PORT to one that `rdma link` lists",
        )
    active = [port for port, state in states.items() if state == "ACTIVE"]
    if not active:
        (device, number), state = next(iter(states.items()))
        raise RdmaError(
            f"port {number} of {device} is not active but {state or 'unreadable'}",
            "check its cable and interface, and on InfiniBand the subnet manager",
        )
    return active


def find_port(settings: Settings) -> Port:
    """Of the active ports, the first of those with the most routable GID."""
    active = find_active_ports(settings)
    found: list[tuple[tuple[bool, ...], Port]] = []
    for device, number in active:
        directory = DEVICES / device / f"ports/{number}"
        ethernet = _read(directory / "link_layer") == "Ethernet"
        for index in _numbers(directory / "gids"):
            if settings.gid_index not in (None, index):
                continue
            gid = IPv6Address(_read(directory / f"gids/{index}") or "::")
            if not any(gid.packed[8:]):
                continue
            routable = _read(directory / f"gid_attrs/types/{index}") == "RoCE v2"
            rank = (not ethernet, routable, bool(gid.ipv4_mapped), not gid.is_link_local)
            found.append((rank, Port(device, number, ethernet, index, gid)))
    if found:
        return max(found, key=lambda each: each[0])[1]
    where = f"port {active[0][1]} of {active[0][0]}"
    if settings.gid_index is None:
        raise RdmaError(f"{where} has no GID", "give its network interface an IP address")
    raise RdmaError(
        f"{where} has no GID {settings.gid_index}",
        "set EMBERFS_RDMA_GID to one that `ibv_devinfo -v` lists, or unset it",
    )


def _numbers(directory: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(directory) if name.isdigit())
    except OSError:
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # The kernel refuses to show an unused entry of a GID table.
        return ""
