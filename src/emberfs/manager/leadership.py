"""One term of leadership, fenced through the KV.

A manager may take over at any moment, since the term in the leader record stops its predecessor's
writes at once. What it cannot stop are the predecessor's leases. Those end within one lease of that
manager's last renewal, so a new leader grants leases right away but outwaits a whole lease before
it counts any disk as down.
"""

import asyncio
import logging

from emberfs.errors import RpcError
from emberfs.kv.interface import Store, Transaction
from emberfs.manager.routes import Routes
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import FORMAT, LEADER_KEY, Edit, State, read_cluster
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import ClusterRecord, LeaderRecord
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal

log = logging.getLogger(__name__)

RENEWALS_PER_LEASE = 10


async def read_leader(txn: Transaction) -> LeaderRecord:
    return LeaderRecord.FromString(await txn.get(LEADER_KEY) or b"")


class Term:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        settings: ManagerSettings,
        record: LeaderRecord,
        state: State,
        started: float,
    ) -> None:
        self.state = state
        self.routes = Routes(state)
        self.longest_lease_seconds = record.lease_seconds
        self.over = False
        self._clock = runtime.clock
        self._store = store
        self._lease_seconds = settings.lease_seconds
        self._number = record.term
        self._began = self._clock.monotonic()
        self._renewed = started
        self._ended = Signal()

    @classmethod
    async def take_over(
        cls,
        runtime: Runtime,
        store: Store,
        settings: ManagerSettings,
        address: str,
        seen: LeaderRecord,
    ) -> "Term | None":
        """None if the leader record is no longer `seen`."""
        started = runtime.clock.monotonic()
        longest = max(seen.lease_seconds, settings.lease_seconds)
        record = LeaderRecord(term=seen.term + 1, address=address, lease_seconds=longest)
        if_new = ClusterRecord(
            format=FORMAT,
            id=f"{runtime.random.getrandbits(64):016x}",
            routing_version=1,
            default_replicas=settings.replicas,
            token_digest=settings.token_digest,
        )

        async def body(txn: Transaction) -> State | None:
            if await read_leader(txn) != seen:
                return None
            txn.set(LEADER_KEY, record.SerializeToString())
            return await State.load(txn, if_new)

        state = await store.transact(body)
        return cls(runtime, store, settings, record, state, started) if state else None

    def seconds_left(self) -> float:
        """The longest lease that may be granted now."""
        return 0 if self.over else self._renewed + self._lease_seconds - self._clock.monotonic()

    async def keep(self) -> None:
        """Renews the term until it is over."""
        while not self.over:
            await self._ended.wait(self._lease_seconds / RENEWALS_PER_LEASE)
            started = self._clock.monotonic()
            if started > self._began + 2 * self.longest_lease_seconds:
                self.longest_lease_seconds = self._lease_seconds
            try:
                await self._store.transact(self._renew)
            except RpcError as error:
                log.warning("cannot renew the leadership: %s", error)
                self.over |= error.code == Code.NOT_LEADER
            else:
                self._renewed = started

    async def commit(self, edit: Edit) -> None:
        """One at a time. Whatever goes wrong ends the term, since the outcome is then unknown."""

        async def body(txn: Transaction) -> None:
            await self._confirm(txn)
            self.state.store(txn, edit)

        try:
            await self._store.transact(body)
        except (RpcError, asyncio.CancelledError):
            self.over = True
            self._ended.notify()
            raise
        self.routes.apply(edit)

    async def _confirm(self, txn: Transaction) -> LeaderRecord:
        record = await read_leader(txn)
        # Another cluster's leader may well be in a term of the same number.
        if (await read_cluster(txn)).id != self.state.cluster.id:
            raise RpcError(Code.NOT_LEADER, "the managers' store no longer holds this cluster")
        if self.over or record.term != self._number:
            raise RpcError(Code.NOT_LEADER, f"the manager at {record.address} has taken over")
        return record

    async def _renew(self, txn: Transaction) -> None:
        record = await self._confirm(txn)
        record.renewals += 1
        record.lease_seconds = self.longest_lease_seconds
        txn.set(LEADER_KEY, record.SerializeToString())
