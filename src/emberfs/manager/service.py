"""A manager: it stands by until the leader falls silent, and answers only while it leads."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from emberfs.address import split_address
from emberfs.errors import RpcError, SetupError
from emberfs.kv.interface import Store, Transaction
from emberfs.manager import maintenance, tokens
from emberfs.manager.leader import Leader
from emberfs.manager.leadership import RENEWALS_PER_LEASE, Term, read_leader
from emberfs.manager.ownership import Ownership
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.status import space_of, status_of
from emberfs.net.rpc import Call, Channels, Handlers
from emberfs.net.tokens import User, revoked
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Empty, Fence
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import (
    MANAGER,
    META,
    SERVING,
    ChainsRequest,
    ClusterSpace,
    DiskLease,
    DiskReport,
    DrainRequest,
    FenceReply,
    HoldRequest,
    LeaderRecord,
    RestartedChains,
    RoutingReply,
    RoutingRequest,
    Service,
    Status,
    TokenIds,
    TokenList,
    TokenRecord,
)
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks, all_of

log = logging.getLogger(__name__)
T = TypeVar("T")

MISSED_RENEWALS = 3
"""After which a standby takes over. That is early enough to renew the disks' leases in time."""
MAX_NAME_BYTES = 400


class ManagerService:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        channels: Channels,
        service: Service,
        settings: ManagerSettings,
    ) -> None:
        self._runtime = runtime
        self._store = store
        self._channels = channels
        self._service = service
        self._settings = settings
        self._leading: Leader | None = None
        self._decisions = Tasks()
        self._planning = asyncio.Lock()
        self._ownership = Ownership(settings)

    def handlers(self) -> Handlers:
        handlers = Handlers(self._admit)
        handlers.add(methods.GET_ROUTING, self._get_routing)
        handlers.add(methods.GET_STATUS, self._get_status)
        handlers.add(methods.GET_SPACE, self._get_space)
        handlers.add(methods.DISK_HEARTBEAT, self._disk_heartbeat)
        handlers.add(methods.SERVICE_HEARTBEAT, self._service_heartbeat)
        handlers.add(methods.ENSURE_CHAINS, self._ensure_chains)
        handlers.add(methods.SET_FENCE, self._set_fence)
        handlers.add(methods.ACCEPT_LOSS, self._accept_loss)
        handlers.add(methods.DRAIN, self._drain)
        handlers.add(methods.HOLD, self._hold)
        handlers.add(methods.ADD_TOKEN, self._add_token)
        handlers.add(methods.LIST_TOKENS, self._list_tokens)
        handlers.add(methods.REVOKE_TOKENS, self._revoke_tokens)
        handlers.add(methods.CHECK_TOKENS, self._check_tokens)
        return handlers

    async def run(self) -> None:
        try:
            while True:
                term = await self._stand_by()
                self._ownership.keep_to(term.state.cluster.id)
                log.info("leading cluster %s", term.state.cluster.id)
                self._leading = leader = Leader(self._runtime, term, self._settings)
                await all_of(term.keep(), leader.run(), leader.mover.run(), self._list_self(leader))
                self._leading = None
                log.info("no longer leading")
        finally:
            self._decisions.cancel()

    async def _stand_by(self) -> Term:
        clock, address = self._runtime.clock, self._service.address
        interval = self._settings.lease_seconds / RENEWALS_PER_LEASE
        seen, seen_since = LeaderRecord(), clock.monotonic()
        complaint = ""
        while True:
            try:
                record = await self._store.transact(self._look)
                if record != seen:
                    seen, seen_since = record, clock.monotonic()
                patience = MISSED_RENEWALS * seen.lease_seconds / RENEWALS_PER_LEASE
                if seen.address in ("", address) or clock.monotonic() - seen_since > patience:
                    term = await Term.take_over(
                        self._runtime, self._store, self._settings, address, seen
                    )
                    if term:
                        return term
                else:
                    with suppress(RpcError):  # The record tells whether the leader lives.
                        await self._channels.call(
                            seen.address,
                            methods.SERVICE_HEARTBEAT,
                            self._service,
                            timeout_seconds=interval / 2,
                        )
            except RpcError as error:
                if error.message != complaint:
                    log.warning("waiting for the KV: %s", complaint := error.message)
            await asyncio.sleep(interval / 2)

    async def _look(self, txn: Transaction) -> LeaderRecord:
        """A takeover needs the leader record unchanged, so the check still holds for that."""
        await self._ownership.check(txn)
        return await read_leader(txn)

    async def _list_self(self, leader: Leader) -> None:
        """So that a successor's status shows this manager, too."""
        while not leader.term.over:
            with suppress(RpcError):  # It has ended the term.
                await self._service_heartbeat(Call(self._service))
            await asyncio.sleep(self._settings.lease_seconds / RENEWALS_PER_LEASE)

    @property
    def _leader(self) -> Leader:
        if not self._leading or self._leading.term.seconds_left() <= 0:
            raise RpcError(Code.NOT_LEADER, f"the manager at {self._service.address} does not lead")
        return self._leading

    async def _decide(self, leader: Leader, decision: Callable[[], Awaitable[T]]) -> T:
        """Runs it alone, and to its end: a caller's deadline must not leave a commit in doubt."""
        await leader.deciding.acquire()

        async def decide() -> T:
            try:
                return await decision()
            finally:
                leader.deciding.release()

        return await self._decisions.see_through(decide())

    async def _plan(self, work: Callable[[], Awaitable[None]]) -> None:
        """Also alone, or two drains could each count on the other's disks. But beside the
        decisions: planning takes seconds, and must not hold up a failover."""
        await self._planning.acquire()

        async def plan() -> None:
            try:
                await work()
            finally:
                self._planning.release()

        await self._decisions.see_through(plan())

    async def _get_routing(self, call: Call[RoutingRequest]) -> RoutingReply:
        routes, known = self._leader.term.routes, call.request.known_version
        if known == routes.version:
            return RoutingReply()
        return RoutingReply(
            routing=routes.since(known) if call.request.takes_changes else routes.whole()
        )

    async def _get_status(self, call: Call[Empty]) -> Status:
        return status_of(self._leader, self._service)

    async def _get_space(self, call: Call[Empty]) -> ClusterSpace:
        return space_of(self._leader)

    async def _disk_heartbeat(self, call: Call[DiskReport]) -> DiskLease:
        leader, report = self._leader, call.request
        if report.cluster_id not in ("", leader.state.cluster.id):
            raise RpcError(
                Code.INVALID,
                "the disk belongs to another cluster; name that cluster, or use an empty directory",
            )
        if leader.restoration.is_revealed_by(report):
            await self._decide(leader, leader.restoration.begin)
        if not leader.registry.knows_disk(report):
            _check(report.service, report.service.disk != 0)
            with leader.registry.arriving(report):
                if not await self._decide(leader, lambda: leader.registry.register_disk(report)):
                    return DiskLease(outdated=True)
        return leader.grant(report)

    async def _service_heartbeat(self, call: Call[Service]) -> Empty:
        leader, service = self._leader, changed(call.request, state="up")
        _check(service, service.role in (MANAGER, META))
        leader.registry.check_store(service)
        leader.fleet.liveness.heard(key := (service.role, service.name))
        if leader.state.services.get(key) != service:
            await self._decide(leader, lambda: leader.registry.register_service(service))
        return Empty()

    async def _ensure_chains(self, call: Call[ChainsRequest]) -> RoutingReply:
        leader = self._leader
        if not leader.state.chains:
            raise RpcError(Code.UNAVAILABLE, "the cluster is still waiting for its disks")

        async def ensure() -> None:
            if laid_out := await leader.lay_out(call.request.replicas):
                await self._decide(leader, lambda: leader.mover.add_chains(laid_out))

        await self._plan(ensure)
        return RoutingReply(routing=leader.term.routes.whole())

    async def _set_fence(self, call: Call[Fence]) -> FenceReply:
        leader, fence = self._leader, call.request
        if fence.version > leader.state.fence.version:
            await self._decide(leader, lambda: leader.set_fence(fence))
        return FenceReply(drained=leader.is_drained(fence.version))

    async def _accept_loss(self, call: Call[Empty]) -> RestartedChains:
        leader = self._leader
        down = {c.id for c in leader.state.chains.values() if c.replicas[0].state != SERVING}
        after = await self._decide(leader, lambda: leader.reconfigure(accept_loss=True))
        return RestartedChains(
            chains=[c.id for c in after if c.id in down and c.replicas[0].state == SERVING]
        )

    async def _drain(self, call: Call[DrainRequest]) -> Empty:
        leader, request = self._leader, call.request

        async def drain() -> None:
            await maintenance.check_drain(leader.state, leader.mover, request)
            await self._decide(
                leader, lambda: leader.term.commit(maintenance.drain(leader.state, request))
            )

        await self._plan(drain)
        return Empty()

    async def _hold(self, call: Call[HoldRequest]) -> Empty:
        leader, now = self._leader, self._now_seconds()
        await self._decide(
            leader, lambda: leader.term.commit(maintenance.hold(leader.state, call.request, now))
        )
        return Empty()

    def _now_seconds(self) -> int:
        return self._runtime.clock.wall_ns() // 10**9

    def _in_force(self, token: int) -> bool:
        return tokens.in_force(self._leader.state, token, self._now_seconds())

    async def _admit(self, user: User, method: methods.Method[Any, Any] | None) -> None:
        if not self._in_force(user.identity.token):
            raise revoked()

    async def _add_token(self, call: Call[TokenRecord]) -> Empty:
        leader, now = self._leader, self._now_seconds()
        await self._decide(
            leader, lambda: leader.term.commit(tokens.add(leader.state, call.request, now))
        )
        return Empty()

    async def _list_tokens(self, call: Call[Empty]) -> TokenList:
        known = self._leader.state.tokens
        return TokenList(tokens=[known[token] for token in known if self._in_force(token)])

    async def _revoke_tokens(self, call: Call[TokenIds]) -> Empty:
        leader, ids = self._leader, call.request.ids
        await self._decide(leader, lambda: leader.term.commit(tokens.revoke(leader.state, ids)))
        return Empty()

    async def _check_tokens(self, call: Call[TokenIds]) -> TokenIds:
        return TokenIds(ids=filter(self._in_force, call.request.ids))


def _check(service: Service, of_the_right_kind: bool) -> None:
    if not of_the_right_kind or not 0 < len(service.name.encode()) <= MAX_NAME_BYTES:
        message = f"a service needs a role, and a name of 1 to {MAX_NAME_BYTES} bytes"
        raise RpcError(Code.INVALID, message)
    try:
        split_address(service.address)
    except SetupError as error:
        raise RpcError(Code.INVALID, str(error)) from None
