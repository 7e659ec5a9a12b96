"""The real network."""

import asyncio
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from emberfs.address import join_address, split_address
from emberfs.errors import SetupError
from emberfs.runtime.names import Resolver
from emberfs.runtime.tls import Tls

HANDSHAKE_SECONDS = 10.0


class TcpListener:
    def __init__(self, server: asyncio.Server, address: str) -> None:
        self._server = server
        self.address = address

    def close(self) -> None:
        self._server.close()


class TcpNetwork:
    def __init__(self, tls: Tls | None = None) -> None:
        """TLS is as the environment says, unless it is given. Raises SetupError."""
        self._tls = Tls.from_environment() if tls is None else tls
        self.encrypted = bool(self._tls)
        self._client_context = self._tls.client_context() if self._tls else None
        self._resolver = Resolver()

    async def connect(self, address: str, protocol: asyncio.BufferedProtocol) -> None:
        host, port = split_address(address)
        *first, last = await self._resolver.resolve(host)
        for place in first:
            try:
                return await self._connect(host, place, port, protocol)
            except OSError as error:
                if not error.errno:  # The host was reached, and TLS failed.
                    raise
        return await self._connect(host, last, port, protocol)

    async def _connect(
        self, host: str, place: str, port: int, protocol: asyncio.BufferedProtocol
    ) -> None:
        loop = asyncio.get_running_loop()
        context = self._client_context
        name = host if context else None
        try:
            transport, _ = await loop.create_connection(
                lambda: protocol, place, port, ssl=context, server_hostname=name
            )
        except ssl.SSLCertVerificationError as error:
            raise OSError(f"its certificate is refused: {error.verify_message}") from None
        except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
            if not context:
                raise
            raise OSError("the TLS handshake failed; does the cluster use TLS?") from None
        if not transport.is_closing():
            _unpace_loopback(transport.get_extra_info("socket"))

    async def listen(
        self, address: str, accept: Callable[[], asyncio.BufferedProtocol]
    ) -> TcpListener:
        host, port = split_address(address)
        context = self._tls.server_context() if self._tls else None
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            bound = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(
                    f"port {port} on {host} is in use; stop what uses it or choose another port"
                ) from None
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise SetupError(
                f"cannot listen on {address}: {cause}; choose an address of this machine"
            ) from None
        # Accepted sockets inherit these, so a peer that vanished does not hold its slot for ever.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        _unpace_loopback(bound)
        server = await asyncio.get_running_loop().create_server(
            accept,
            sock=bound,
            backlog=1024,
            ssl=context,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if context else None,
        )
        return TcpListener(server, join_address(host, bound.getsockname()[1]))


def _unpace_loopback(connection: socket.socket) -> None:
    """Where BBR is the default, its pacing only cuts a local transfer into more wake-ups."""
    with suppress(OSError):  # Some sandboxes offer no choice.
        if ipaddress.ip_address(connection.getsockname()[0]).is_loopback:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
