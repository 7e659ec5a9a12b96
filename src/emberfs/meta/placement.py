"""Layouts, and the chains that a new file gets."""

from collections.abc import Iterable
from random import Random

from emberfs import chunk
from emberfs.chains.managers import Managers
from emberfs.chains.router import Router
from emberfs.chains.table import Table
from emberfs.errors import RpcError
from emberfs.meta.stops import NeedsChains
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Content
from emberfs.proto.manager_pb2 import ChainsRequest
from emberfs.proto.meta_pb2 import Layout

_MANAGER_SECONDS = 5.0


class Placement:
    """Answers from the last routing seen, so that no transaction waits for a manager."""

    def __init__(self, random: Random, managers: Managers, router: Router) -> None:
        self._managers = managers
        self._router = router
        self._version = 0
        self._default_replicas = 0
        self._tables: dict[int, list[int]] = {}
        self._writable: dict[int, list[int]] = {}
        self._turn = random.getrandbits(32)

    @property
    def version(self) -> int:
        return self._version

    @property
    def ready(self) -> bool:
        return self._default_replicas in self._tables

    async def refresh(self) -> None:
        await self._router.update(_MANAGER_SECONDS)
        self._adopt(self._router.table)

    async def await_chains(self, replicas: int) -> None:
        await self.refresh()
        if not self.width(replicas):
            raise RpcError(
                Code.UNAVAILABLE,
                f"the cluster has no chains of {replicas or self._default_replicas} replicas yet; "
                "start its storage services",
            )

    async def ensure_chains(self, replicas: int) -> str:
        """Why there can be no chains with this many replicas; empty if there are some now."""
        if not self._version:
            await self.refresh()
        request = ChainsRequest(replicas=replicas or self._default_replicas)
        try:
            reply = await self._managers.call(
                methods.ENSURE_CHAINS, request, timeout_seconds=_MANAGER_SECONDS
            )
        except RpcError as error:
            if error.code != Code.INVALID:
                raise
            return error.message
        self._adopt(Table(reply.routing))
        return ""

    def _adopt(self, table: Table) -> None:
        if table.version > self._version:
            self._version = table.version
            self._default_replicas = table.default_replicas
            self._tables, self._writable = {}, {}
            for chain, route in sorted(table.routes.items()):
                self._tables.setdefault(route.replicas, []).append(chain)
                if route.writable:
                    self._writable.setdefault(route.replicas, []).append(chain)

    def width(self, replicas: int) -> int:
        """How many chains have this many replicas."""
        return len(self._tables.get(replicas or self._default_replicas, ()))

    def knows(self, chains: Iterable[int]) -> bool:
        return not set(chains).difference(*self._tables.values())

    def fill(self, layout: Layout) -> None:
        """Puts the cluster's defaults in the fields that are 0."""
        layout.chunk_bytes = layout.chunk_bytes or chunk.DEFAULT_CHUNK_BYTES
        layout.replicas = layout.replicas or self._default_replicas
        if not layout.stripe:
            width = self.width(layout.replicas)
            layout.stripe = min(chunk.DEFAULT_STRIPE, width or chunk.DEFAULT_STRIPE)

    def lay_out(self, layout: Layout, content: Content) -> None:
        """Completes the layout that a new file inherited, and picks its chains."""
        replicas = layout.replicas or self._default_replicas
        # A narrower stripe serves the file better than a chain on which its writes would wait.
        table = self._writable.get(replicas) or self._tables.get(replicas)
        if not table:
            raise NeedsChains(layout.replicas)
        self.fill(layout)
        layout.stripe = min(layout.stripe, len(table))
        # A small file lies wholly on its first chain, so that is the one to spread.
        self._turn += 1
        start = self._turn % len(table)
        chains = table[start : start + layout.stripe]
        content.chains.extend(chains + table[: layout.stripe - len(chains)])
        content.chunk_bytes = layout.chunk_bytes
