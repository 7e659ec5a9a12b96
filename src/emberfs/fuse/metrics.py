"""A mount's metrics, on a port of its own."""

import hmac
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from emberfs.chains.managers import Managers
from emberfs.client.core import Core
from emberfs.fuse.dispatch import Dispatcher
from emberfs.net.client import FrameChannels
from emberfs.net.http import HttpServer, Page
from emberfs.net.tokens import is_users
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.methods import GET_SPACE
from emberfs.runtime import Runtime
from emberfs.runtime.metrics import CONTENT_TYPE, gauge, render, tally_metrics

_ASK_SECONDS = 3.0


class _TokenCheck:
    """A mount may hold only a user's token, which verifies no other. So it asks a manager."""

    def __init__(self, runtime: Runtime, addresses: Sequence[str], own_token: str) -> None:
        self._runtime = runtime
        self._addresses = addresses
        self._cluster_token = None if is_users(own_token) else own_token.encode()

    async def admit(self, offered: str) -> None:
        if self._cluster_token and hmac.compare_digest(self._cluster_token, offered.encode()):
            return
        channels = FrameChannels(self._runtime, offered)
        try:
            # Any call would do, and this one's answer is small.
            await Managers(self._runtime, channels, self._addresses).call(
                GET_SPACE, Empty(), timeout_seconds=_ASK_SECONDS
            )
        finally:
            await channels.close()


@asynccontextmanager
async def serving_metrics(
    address: str, managers: Sequence[str], token: str, core: Core, dispatcher: Dispatcher
) -> AsyncIterator[str]:
    """Yields the address as bound."""

    async def page() -> Page:
        unsaved_bytes = core.context.write_budget.used_bytes
        metrics = [
            *tally_metrics("fuse", "operation", dispatcher.tallies, ["EIO", "ENOSPC", "ETIMEDOUT"]),
            gauge("fuse_waiting_requests", "Requests under way.", dispatcher.waiting),
            gauge("fuse_unsaved_bytes", "Memory that unacknowledged writes take.", unsaved_bytes),
        ]
        return Page(CONTENT_TYPE, render(metrics))

    runtime = Runtime()
    server = HttpServer(_TokenCheck(runtime, managers, token).admit, {"/metrics": page})
    listener = await runtime.network.listen(address, server.accept)
    try:
        yield listener.address
    finally:
        listener.close()
        server.close()
