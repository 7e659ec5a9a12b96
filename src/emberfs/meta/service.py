"""The meta service: its handlers and its background loops."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from emberfs.chains.chunks import Chunks
from emberfs.chains.managers import Managers
from emberfs.chains.revocations import Revocations
from emberfs.chains.router import Router
from emberfs.errors import RpcError, SetupError
from emberfs.kv.interface import Store
from emberfs.meta import inspection, keys, restored, schema, sessions
from emberfs.meta.batcher import Batcher
from emberfs.meta.collector import Collector
from emberfs.meta.executor import Executor
from emberfs.meta.expiry import Expiry, Fencer
from emberfs.meta.lock_watcher import LockWatcher
from emberfs.meta.owners import Owners
from emberfs.meta.pinned_store import PinnedStore
from emberfs.meta.placement import Placement
from emberfs.meta.reconciler import Reconciler
from emberfs.meta.settings import MetaSettings
from emberfs.meta.truncator import Truncator
from emberfs.net.rpc import Call, Handlers
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import Service
from emberfs.proto.meta_pb2 import (
    Batch,
    BatchReply,
    CloseSessionRequest,
    ExamineReply,
    ExamineRequest,
    LockWatch,
    LockWatchReply,
    OpenSessionRequest,
    Renewal,
    ScanReply,
    ScanRequest,
    SessionLease,
)
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import all_of

log = logging.getLogger(__name__)
InSessionT = TypeVar("InSessionT", Batch, LockWatch, Renewal, CloseSessionRequest)

HEARTBEAT_SECONDS = 1.0
ROUTING_SECONDS = 1.0
"""How soon new files start to use new chains, and to avoid those that cannot be written."""
_REMINDER_SECONDS = 30.0
_JOIN_PAUSE_SECONDS = 0.1


class MetaService:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        managers: Managers,
        router: Router,
        chunks: Chunks,
        service: Service,
        settings: MetaSettings,
    ) -> None:
        clock = self._clock = runtime.clock
        self._random = runtime.random
        store = self._store = PinnedStore(clock, store)
        self._managers = managers
        self._service = service
        self._settings = settings
        self._batcher = Batcher(clock, store)
        self._placement = Placement(runtime.random, managers, router)
        self._truncator = Truncator(store, self._batcher, chunks)
        self._executor = Executor(clock, store, self._batcher, self._placement, self._truncator)
        self._expiry = Expiry(clock, store, settings)
        self._fencer = Fencer(store, managers)
        self._collector = Collector(clock, store, chunks, settings)
        self._lock_watcher = LockWatcher(store)
        self._owners = Owners(store)
        self._revocations = Revocations(runtime, managers)
        self._reconciler = Reconciler(store, chunks)
        self._prepared = False
        self._reconciled = False
        self._admitted = False
        self._routing_due = 0.0

    def handlers(self) -> Handlers:
        handlers = Handlers(self._revocations.admit)
        handlers.add(methods.EXECUTE, self._execute, eager=True)
        handlers.add(methods.OPEN_SESSION, self._open_session)
        handlers.add(methods.RENEW_SESSION, self._renew_session)
        handlers.add(methods.CLOSE_SESSION, self._close_session)
        handlers.add(methods.WATCH_LOCKS, self._watch_locks)
        handlers.add(methods.SCAN, self._scan)
        handlers.add(methods.EXAMINE, self._examine)
        handlers.add(methods.DISCARD_LOST, self._discard_lost)
        return handlers

    async def run(self) -> None:
        """Raises SetupError if the store has a format from the future, or is not the cluster's."""
        tick = self._settings.tick_seconds
        managers = f"a manager at {', '.join(self._managers.addresses)}"
        try:
            await self._repeat("the metadata store", self._prepare, tick, lambda: self._prepared)
            await self._repeat(managers, self._join, _JOIN_PAUSE_SECONDS, lambda: self._admitted)
            await all_of(self._repeat(managers, self._heartbeat, HEARTBEAT_SECONDS), self._tend())
        finally:
            await self._lock_watcher.close()
            await self._truncator.close()
            await self._batcher.close()

    async def _tend(self) -> None:
        tick = self._settings.tick_seconds
        if not self._reconciled:
            awaited = "the restored files' chains"
            await self._repeat(awaited, self._reconcile, tick / 4, lambda: self._reconciled)
        await all_of(
            self._repeat("the metadata store", self._expiry.watch, tick),
            self._repeat("the fence on ended sessions", self._fencer.publish, tick),
            self._repeat("truncates to finish", self._truncator.adopt_abandoned, tick),
            self._repeat("a collector's round", self._collector.advance_round, tick),
            self._repeat("removed trees to go", self._collector.dismantle, tick),
            self._repeat("removed files to go", self._collector.reap, tick),
            self._repeat("removed chunks to go", self._collector.free, tick),
        )

    async def _reconcile(self) -> None:
        # Until then the chain table may be the dump's, and name disks that have since been left.
        status = await self._managers.call(
            methods.GET_STATUS, Empty(), timeout_seconds=2 * HEARTBEAT_SECONDS
        )
        if status.hindrance:
            raise RpcError(Code.UNAVAILABLE, status.hindrance)
        await self._reconciler.run()
        self._reconciled = True

    async def _repeat(
        self,
        awaited: str,
        step: Callable[[], Awaitable[None]],
        pause_seconds: float,
        done: Callable[[], bool] = lambda: False,
    ) -> None:
        reported_at = None
        while True:
            try:
                await step()
            except RpcError as error:
                now = self._clock.monotonic()
                if reported_at is None or now - reported_at >= _REMINDER_SECONDS:
                    log.warning("waiting for %s: %s", awaited, error)
                    reported_at = now
            else:
                if reported_at is not None:
                    log.info("no longer waiting for %s", awaited)
                    reported_at = None
            if done():
                return
            await asyncio.sleep(pause_seconds)

    async def _prepare(self) -> None:
        await self._store.transact(lambda kv: schema.prepare(kv, self._clock.wall_ns()))
        if_new = self._random.randrange(1, 1 << 63)
        store, cluster_id = await self._store.transact(lambda kv: schema.identify(kv, if_new))
        self._store.pin(store)
        self._reconciled = await self._store.transact(lambda kv: kv.get(keys.UNCHECKED)) is None
        self._service = changed(self._service, store=store, cluster_id=cluster_id)
        self._prepared = True

    async def _join(self) -> None:
        """Before it serves or collects: a wrong store's numbers name other files' chunks."""
        await self._report()
        if not self._service.cluster_id:
            status = await self._managers.call(
                methods.GET_STATUS, Empty(), timeout_seconds=2 * HEARTBEAT_SECONDS
            )
            joined = await self._store.transact(lambda kv: schema.join(kv, status.cluster_id))
            self._service = changed(self._service, cluster_id=joined)
            if joined != status.cluster_id:
                await self._report()  # Which the manager refuses.
        self._admitted = True

    async def _report(self) -> None:
        try:
            await self._managers.call(
                methods.SERVICE_HEARTBEAT, self._service, timeout_seconds=2 * HEARTBEAT_SECONDS
            )
        except RpcError as error:
            if error.code == Code.INVALID:
                raise SetupError(error.message) from None
            raise

    async def _heartbeat(self) -> None:
        await self._report()
        if not self._placement.ready or self._clock.monotonic() >= self._routing_due:
            await self._placement.refresh()
            self._routing_due = self._clock.monotonic() + ROUTING_SECONDS

    async def _require_prepared(self) -> None:
        if not self._admitted:
            try:
                if not self._prepared:
                    await self._prepare()
                await self._join()
            except SetupError as error:
                raise RpcError(Code.UNAVAILABLE, str(error)) from error
        if not self._reconciled:
            raise RpcError(
                Code.UNAVAILABLE,
                "the restored files are still being compared with the disks; wait, and check with "
                "`emberfs status` that every chain serves",
            )

    async def _enter_session(self, call: Call[InSessionT]) -> None:
        await self._require_prepared()
        if call.user:
            call.request.session = await self._owners.session_for(call.user, call.request.session)

    async def _execute(self, call: Call[Batch]) -> BatchReply:
        if call.user or not (self._admitted and self._reconciled):
            await asyncio.sleep(0)  # From here on it has a task, which timeouts need.
            await self._enter_session(call)
        reply = await self._executor.execute(call.request, call.user)
        if self._lock_watcher.watching and any(
            operation.WhichOneof("kind") in ("set_lock", "cancel_wait")
            for operation in call.request.operations
        ):
            self._lock_watcher.look_soon()
        return reply

    async def _watch_locks(self, call: Call[LockWatch]) -> LockWatchReply:
        await self._enter_session(call)
        return await self._lock_watcher.watch(call.request)

    async def _open_session(self, call: Call[OpenSessionRequest]) -> SessionLease:
        await self._require_prepared()
        client, token = call.request.client, call.user.identity.token if call.user else 0
        lease = await self._batcher.submit(
            lambda tree: sessions.open_session(tree.kv, self._settings, client, token)
        )
        if lease is None:
            raise RpcError(
                Code.UNAVAILABLE,
                f"the cluster has its limit of {sessions.MAX_SESSIONS} clients; close some",
            )
        return lease

    async def _renew_session(self, call: Call[Renewal]) -> SessionLease:
        await self._enter_session(call)
        # Not through the batcher: a queue of mutations must not cost anyone their session.
        return await self._store.transact(
            lambda kv: sessions.renew(kv, self._settings, call.request)
        )

    async def _close_session(self, call: Call[CloseSessionRequest]) -> Empty:
        await self._enter_session(call)
        await self._batcher.submit(lambda tree: sessions.end(tree.kv, call.request.session))
        return Empty()

    async def _scan(self, call: Call[ScanRequest]) -> ScanReply:
        await self._require_prepared()
        return await self._store.transact(lambda kv: inspection.scan(call.request, kv))

    async def _examine(self, call: Call[ExamineRequest]) -> ExamineReply:
        await self._require_prepared()
        return await self._store.transact(lambda kv: inspection.examine(call.request, kv))

    async def _discard_lost(self, call: Call[ScanRequest]) -> ScanReply:
        await self._require_prepared()
        return await self._batcher.submit(lambda tree: restored.discard_lost(call.request, tree))
