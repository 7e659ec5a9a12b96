"""Network namespaces. None has a name or a route out, and each ends with its last process."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.driver import command
from emberfs.errors import SetupError

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.78.0"
_BRIDGE = "switch"
SWITCH_ADDRESS = f"{_SUBNET}.254"


def enter_own_network() -> None:
    """For this thread and all that it starts. Then no other program's traffic is counted."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        reason = os.strerror(ctypes.get_errno())
        raise SetupError(f"cannot make a network namespace: {reason}; run as root")
    command("ip", "link", "set", "lo", "up")


def received_bytes(pid: int, device: str) -> int:
    """By a device in that process's network namespace."""
    lines = (line.split(":") for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:])
    return int({name.strip(): counts for name, counts in lines}[device].split()[0])


class Host:
    """A namespace with one link, to the switch."""

    def __init__(self, number: int, pid: int) -> None:
        self.address = f"{_SUBNET}.{number}"
        self.port = f"port{number}"
        self.prefix = ("nsenter", f"--net=/proc/{pid}/ns/net")

    def limit(self, bits_per_second: int) -> None:
        """What it sends. The queue is long, so that senders wait rather than lose packets."""
        bucket = ("tbf", "rate", f"{bits_per_second}bit", "burst", "256kb", "latency", "500ms")
        command(*self.prefix, "tc", "qdisc", "replace", "dev", "eth0", "root", *bucket)

    def sent_bytes(self) -> int:
        return received_bytes(os.getpid(), self.port)


@contextmanager
def switch() -> Iterator[None]:
    """Call `enter_own_network` first."""
    command("ip", "link", "add", _BRIDGE, "up", "type", "bridge")
    try:
        command("ip", "address", "add", f"{SWITCH_ADDRESS}/24", "dev", _BRIDGE)
        # Else it takes the lowest of its ports' addresses, and changes as they come.
        command("ip", "link", "set", _BRIDGE, "address", "02:00:00:00:00:fe")
        yield
    finally:
        command("ip", "link", "delete", _BRIDGE)


@contextmanager
def host(number: int) -> Iterator[Host]:
    keep = ("unshare", "--net", "sh", "-c", "echo && exec cat")
    with subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        try:
            if not (keeper.stdout and keeper.stdout.readline()):
                raise SetupError("`unshare --net` failed; run as root")
            made = Host(number, keeper.pid)
            far_end = ("peer", "name", "eth0", "netns", str(keeper.pid))
            command("ip", "link", "add", made.port, "type", "veth", *far_end)
            try:
                command("ip", "link", "set", made.port, "master", _BRIDGE, "up")
                command(*made.prefix, "ip", "address", "add", f"{made.address}/24", "dev", "eth0")
                for device in ("lo", "eth0"):
                    command(*made.prefix, "ip", "link", "set", device, "up")
                yield made
            finally:
                # It would go with the namespace, but only later, and its name is wanted again.
                command("ip", "link", "delete", made.port)
        finally:
            keeper.kill()
