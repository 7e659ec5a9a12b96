"""The way from a replica to its successor, for one version of their chain."""

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from emberfs.chains.table import Route
from emberfs.errors import RpcError
from emberfs.net.rpc import Buffer
from emberfs.proto.common_pb2 import Code
from emberfs.proto.methods import Method, ReplyT
from emberfs.proto.storage_pb2 import (
    CompareRequest,
    DigestRequest,
    ForwardRequest,
    Hop,
    ReserveRequest,
)
from emberfs.runtime.tasks import Backoff
from emberfs.storage.node import Node

HopT = TypeVar("HopT", CompareRequest, DigestRequest, ForwardRequest, ReserveRequest)

ATTEMPT_SECONDS = 3.0
STUCK_SECONDS = 15.0
"""For each replica downstream, so that the one next to the fault is the first to report it."""


class Link:
    def __init__(self, node: Node, route: Route) -> None:
        downstream = route.members[route.members.index(node.engine.disk_id) + 1 :]
        self.downstream = downstream
        self._node = node
        self._route = route
        self._cut = False
        self._attempts: list[asyncio.Timeout] = []
        self._unanswered_since: float | None = None

    @property
    def stuck(self) -> bool:
        if self._unanswered_since is None:
            return False
        waited = self._node.runtime.clock.monotonic() - self._unanswered_since
        return waited > STUCK_SECONDS * len(self.downstream)

    def cut(self) -> None:
        """The chain has a new version. A paused successor would never say so itself."""
        self._cut = True
        while self._attempts:
            self._attempts.pop().reschedule(0)

    async def call(
        self, method: Method[HopT, ReplyT], request: HopT, payload: Sequence[Buffer] = ()
    ) -> ReplyT:
        """Tries until the successor answers. Raises STALE_ROUTING once the link is cut."""
        node, route = self._node, self._route
        started = node.runtime.clock.monotonic()
        backoff = Backoff(node.runtime.random)
        while not self._cut:
            if self._unanswered_since is None:
                self._unanswered_since = node.runtime.clock.monotonic()
            hop = Hop(
                chain=route.chain,
                chain_version=route.version,
                sequence=node.next_number(),
                disk=self.downstream[0],
            )
            request.hop.CopyFrom(hop)
            address = node.table.addresses[self.downstream[0]]
            patience = ATTEMPT_SECONDS + (node.runtime.clock.monotonic() - started) / 2
            attempt = asyncio.timeout(None)
            try:
                async with attempt:
                    self._attempts.append(attempt)
                    reply = await node.channels.call(
                        address, method, request, timeout_seconds=patience, payload=payload
                    )
            except TimeoutError:
                break
            except RpcError as error:
                if error.code in (Code.NO_SPACE, Code.DAMAGED):
                    self._unanswered_since = None
                    raise
                if error.code == Code.STALE_ROUTING:
                    node.news.notify()
            else:
                self._unanswered_since = None
                if not self._cut:
                    return reply.message
            finally:
                if attempt in self._attempts:
                    self._attempts.remove(attempt)
            await backoff.pause()
        raise RpcError(Code.STALE_ROUTING, f"chain {route.chain} has been reconfigured")
