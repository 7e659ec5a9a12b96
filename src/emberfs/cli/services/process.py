"""The life of a service's process: it listens, serves, and ends at a signal or its first fault."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

import uvloop

from emberfs.address import join_address, split_address
from emberfs.cli.logs import log_to_stderr
from emberfs.cli.services.identity import identifying
from emberfs.errors import InvariantError, RpcError, SetupError
from emberfs.net.grpc_carrier import DualServer
from emberfs.net.metrics import Monitor
from emberfs.net.rdma.answering import Gateway
from emberfs.net.rdma.settings import RdmaError
from emberfs.net.rpc import Handlers, Service
from emberfs.net.tokens import MAX_TOKEN_BYTES, is_users, token_is_sendable
from emberfs.proto import manager_pb2
from emberfs.runtime import Runtime
from emberfs.runtime.polling import polling

log = logging.getLogger(__name__)

STOP_SECONDS = 15
MAX_NAME_BYTES = 255
_ANY_HOST = ("0.0.0.0", "::")


@dataclass(frozen=True, slots=True)
class Endpoint:
    role: manager_pb2.Role
    name: str | None
    listen: str
    advertise: str | None
    token: str


Built = tuple[Service, Callable[[Handlers], Monitor]]
# Builds a service, and leaves on the stack whatever must be closed after it.
Build = Callable[[Runtime, manager_pb2.Service, AsyncExitStack], Built]


def run_service(endpoint: Endpoint, build: Build) -> None:
    name = endpoint.name
    if name is not None and not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise SetupError(f"{name!r} cannot name a service; use 1 to 255 bytes of printable text")
    if not token_is_sendable(endpoint.token):
        raise SetupError(
            f"the token cannot be sent; use at most {MAX_TOKEN_BYTES} printable ASCII characters"
        )
    if is_users(endpoint.token):
        raise SetupError("a service cannot run on a user's token; give it the cluster's own")
    log_to_stderr(name or manager_pb2.Role.Name(endpoint.role).lower())
    # Every client holds a connection, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_serve(endpoint, build))


def advertised_address(bound: str, advertise: str | None) -> str:
    """`advertise` is HOST or HOST:PORT; what it leaves out is taken from `bound`."""
    host, port = split_address(bound)
    if advertise is None:
        return join_address(socket.gethostname() if host in _ANY_HOST else host, port)
    if ":" not in advertise or advertise.endswith("]"):
        advertise += ":0"
    host, chosen_port = split_address(advertise)
    if host in _ANY_HOST:
        raise SetupError(f"nobody can connect to {host}; advertise this machine's name or address")
    return join_address(host, chosen_port or port)


class _Ending:
    """The first reason to stop: a signal, or a fault."""

    def __init__(self) -> None:
        self.reached = asyncio.Event()
        self.fault: BaseException | None = None

    def stop(self, fault: BaseException | None = None) -> None:
        if self.reached.is_set():
            return
        self.reached.set()
        self.fault = fault
        # SIGALRM ends the process even if a thread is stuck on a dead disk.
        signal.alarm(STOP_SECONDS)
        if fault and not isinstance(fault, SetupError):
            log.critical("stopping after a fault", exc_info=fault)

    def on_run_ended(self, task: asyncio.Task[None]) -> None:
        fault = None if task.cancelled() else task.exception()
        self.stop(fault or InvariantError("the service's background work ended"))

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        fault = context.get("exception")
        # The loop has closed that connection; one peer must not be able to end the service.
        of_a_peer = "transport" in context and not isinstance(fault, InvariantError)
        abandoned_call = "future" in context and isinstance(fault, RpcError)
        if fault is None or of_a_peer or abandoned_call or self.reached.is_set():
            loop.default_exception_handler(context)
        else:
            self.stop(fault)


async def _serve(endpoint: Endpoint, build: Build) -> None:
    loop = asyncio.get_running_loop()
    ending = _Ending()
    loop.set_exception_handler(ending.on_loop_error)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, ending.stop)

    runtime = Runtime()
    # Unwound from the right: the server stops taking calls before the parts behind it close.
    async with AsyncExitStack() as parts, AsyncExitStack() as front:
        server = DualServer(runtime, endpoint.token)
        if endpoint.role != manager_pb2.MANAGER:  # No program waits for a heartbeat.
            server.after_small_calls(parts.enter_context(polling()))
        await server.listen(endpoint.listen)
        front.push_async_callback(server.close)
        address = advertised_address(server.address, endpoint.advertise)
        role = manager_pb2.Role.Name(endpoint.role).lower()
        identity = manager_pb2.Service(
            role=endpoint.role,
            name=endpoint.name or f"{role}@{address}",
            address=address,
            pid=os.getpid(),
        )
        log_to_stderr(identity.name)
        if endpoint.role == manager_pb2.STORAGE:
            identity.rdma_port = _rdma_port(runtime)
        service, monitor = build(runtime, identity, parts)
        handlers = identifying(service.handlers(), identity)
        await server.serve(handlers, monitor(handlers).server(endpoint.token))
        running = asyncio.create_task(service.run())
        running.add_done_callback(ending.on_run_ended)
        parts.push_async_callback(_cancel, running)
        log.info("listening on %s, reached at %s", server.address, address)
        await ending.reached.wait()
    if ending.fault:
        raise ending.fault
    log.info("%s has stopped", identity.name)


def _rdma_port(runtime: Runtime) -> str:
    """Empty if there is none to use, unless one is required."""
    gateway = Gateway(runtime)
    if not gateway.host.worth_trying:
        return ""
    try:
        port = gateway.rehearse()
    except RdmaError as error:
        if gateway.host.required:
            raise
        log.warning("payloads travel by TCP: %s", error)
        return ""
    log.info("payloads travel by RDMA on %s, with peers that have it", port)
    return port


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
