"""Puts each kind of service together. A process imports only the kind that it runs."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from emberfs.chains.managers import Managers
from emberfs.cli.services.engine_wait import AfterEngine
from emberfs.cli.services.process import Build, Built
from emberfs.cli.text import printable
from emberfs.net.client import FrameChannels
from emberfs.net.grpc_carrier import GrpcChannels
from emberfs.net.rpc import Channels
from emberfs.proto import manager_pb2
from emberfs.runtime import Runtime

if TYPE_CHECKING:
    from emberfs.kv.interface import Store
    from emberfs.manager.settings import ManagerSettings
    from emberfs.meta.settings import MetaSettings

CHUNK_TIMEOUT_SECONDS = 30.0


def manager(token: str, open_store: Callable[[], "Store"], settings: "ManagerSettings") -> Build:
    from emberfs.manager.metrics import ManagerMonitor
    from emberfs.manager.service import ManagerService

    def build(runtime: Runtime, identity: manager_pb2.Service, parts: AsyncExitStack) -> Built:
        store = open_store()
        parts.push_async_callback(store.close)
        channels = _grpc(token, parts)
        service = ManagerService(runtime, store, channels, identity, settings)
        return AfterEngine(store, service), partial(ManagerMonitor, store, channels)

    return build


def meta(
    addresses: Sequence[str],
    token: str,
    open_store: Callable[[], "Store"],
    settings: "MetaSettings",
) -> Build:
    from emberfs.chains.chunks import Chunks
    from emberfs.chains.router import Router
    from emberfs.meta.metrics import CountingStore, MetaMonitor
    from emberfs.meta.service import MetaService

    def build(runtime: Runtime, identity: manager_pb2.Service, parts: AsyncExitStack) -> Built:
        store = CountingStore(open_store())
        parts.push_async_callback(store.close)
        managers = Managers(runtime, _grpc(token, parts), addresses)
        router = Router(runtime, managers)
        parts.push_async_callback(router.close)
        frames = _frames(runtime, token, parts)
        chunks = Chunks(runtime, frames, router, timeout_seconds=CHUNK_TIMEOUT_SECONDS)
        parts.push_async_callback(chunks.close)
        service = MetaService(runtime, store, managers, router, chunks, identity, settings)
        return AfterEngine(store, service), partial(MetaMonitor, store)

    return build


def storage(
    addresses: Sequence[str],
    token: str,
    data_dir: Path,
    capacity_bytes: int | None,
    direct: bool,
    host_and_rack: tuple[str, str] = ("", ""),
) -> Build:
    from emberfs.storage.local_disk import LocalDisk
    from emberfs.storage.metrics import StorageMonitor
    from emberfs.storage.service import StorageService

    def build(runtime: Runtime, identity: manager_pb2.Service, parts: AsyncExitStack) -> Built:
        disk = LocalDisk(data_dir, capacity_bytes, direct=direct)
        parts.callback(disk.close)
        identity.data_dir = printable(str(data_dir))
        identity.host, identity.rack = host_and_rack
        # Not by gRPC, which costs the leader too much for the heartbeats of thousands of disks.
        managers = Managers(runtime, _frames(runtime, token, parts), addresses)
        service = StorageService(runtime, disk, _frames(runtime, token, parts), managers, identity)
        return service, partial(StorageMonitor, service.node)

    return build


def _grpc(token: str, parts: AsyncExitStack) -> Channels:
    channels = GrpcChannels(token)
    parts.push_async_callback(channels.close)
    return channels


def _frames(runtime: Runtime, token: str, parts: AsyncExitStack) -> Channels:
    channels = FrameChannels(runtime, token)
    parts.push_async_callback(channels.close)
    return channels
