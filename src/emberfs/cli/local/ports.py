"""Chooses a local cluster's ports, and keeps them while its services start and restart."""

import errno
import socket
from contextlib import ExitStack

from emberfs.cli.local.plan import HOST, Plan
from emberfs.cli.options import DEFAULT_PORT
from emberfs.cli.text import tell
from emberfs.errors import SetupError


def reserve_ports(plan: Plan, first_port: int | None, held: ExitStack) -> dict[str, int]:
    """The managers count up from `first_port`; if that is 0 or None they stay where they were."""
    if first_port is None and not plan.ports:
        first_port = DEFAULT_PORT
    managers = plan.names("manager")
    ports: dict[str, int] = {}
    if first_port:
        for port, name in enumerate(managers, first_port):
            if port > 65535:
                raise SetupError(f"{name} would need port {port}; pass a lower --port")
            try:
                ports[name] = _reserve(port, held)
            except OSError as error:
                cause = "is in use" if error.errno == errno.EADDRINUSE else "is not ours to use"
                raise SetupError(
                    f"port {port} {cause}; pass another --port, or --port 0 for any free one"
                ) from None
    for name, port in plan.ports.items():
        if name not in ports and port not in ports.values():
            try:
                ports[name] = _reserve(port, held)
            except OSError:
                if name in managers:
                    tell("warning", f"port {port} is in use, so the cluster has a new URL")
    return {name: ports.get(name) or _reserve(0, held) for name in plan.roles()}


def _reserve(port: int, held: ExitStack) -> int:
    # Bound but not listening: the service can still bind it, while the kernel gives it to nobody
    # who asks for any free port.
    reservation = held.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, port))
    return int(reservation.getsockname()[1])
