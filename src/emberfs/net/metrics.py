"""What every service shows over HTTP: /metrics for Prometheus, and /calls for `emberfs top`."""

import time
from collections.abc import Iterable

from prometheus_client import Metric

from emberfs.net.http import HttpServer, Page, Pages, json_page
from emberfs.net.rpc import Handlers
from emberfs.net.tokens import User, identify
from emberfs.runtime.metrics import CONTENT_TYPE, render, tally_metrics


class Monitor:
    """Each kind of service adds its own metrics to those of its calls."""

    def __init__(self, handlers: Handlers) -> None:
        self.handlers = handlers
        self._started = time.monotonic()

    async def collect(self) -> Iterable[Metric]:
        return ()

    async def admit(self, user: User) -> None:
        await self.handlers.admit(user)

    def pages(self) -> Pages:
        return {"/metrics": self._metrics, "/calls": self._calls}

    def server(self, cluster_token: str) -> HttpServer:
        async def admit(offered: str) -> None:
            if user := identify(cluster_token, offered):
                await self.admit(user)

        return HttpServer(admit, self.pages())

    async def _metrics(self) -> Page:
        own = await self.collect()
        calls = tally_metrics("rpc", "method", self.handlers.tallies, ["INTERNAL"])
        return Page(CONTENT_TYPE, render([*own, *calls]))

    async def _calls(self) -> Page:
        """Much cheaper to make and to read than the text format, for hundreds of disks a second."""
        calls = {
            name: [tally.buckets, tally.received_bytes, tally.sent_bytes, tally.errors]
            for name, tally in self.handlers.tallies.items()
            if tally.calls
        }
        return json_page({"started": self._started, "now": time.monotonic(), "calls": calls})
