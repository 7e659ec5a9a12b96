"""A manager's metrics, with the whole cluster's while it leads, and the list of what to scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from emberfs.errors import RpcError
from emberfs.kv.interface import Store
from emberfs.manager.leadership import read_leader
from emberfs.net.http import Page, Pages, json_page
from emberfs.net.metrics import Monitor
from emberfs.net.rpc import Channels, Handlers
from emberfs.net.tokens import User, revoked
from emberfs.proto.chains import host_of, replica_count
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.manager_pb2 import SERVING, STORAGE, Role, Service, Status, TokenIds
from emberfs.proto.methods import CHECK_TOKENS, GET_STATUS, Method, ReplyT, RequestT
from emberfs.runtime.metrics import gauge, gauges

_ASK_SECONDS = 2.0
_HEALTHS = ("whole", "degraded", "read_only", "down")
_DISK_STATES = ("up", "draining", "down", "held", "lost")


class ManagerMonitor(Monitor):
    def __init__(self, store: Store, channels: Channels, handlers: Handlers) -> None:
        super().__init__(handlers)
        self._store = store
        self._channels = channels

    def pages(self) -> Pages:
        return {**super().pages(), "/targets": self._targets}

    async def collect(self) -> Iterable[Metric]:
        status = await self._own_status()
        leader = gauge("manager_leader", "1 if this manager leads.", status is not None)
        return [leader, *(() if status is None else cluster_metrics(status))]

    async def admit(self, user: User) -> None:
        try:
            await super().admit(user)
        except RpcError as error:
            if error.code != Code.NOT_LEADER:
                raise
            if not (await self._ask_leader(CHECK_TOKENS, TokenIds(ids=[user.identity.token]))).ids:
                raise revoked() from None

    async def _targets(self) -> Page:
        """Prometheus's HTTP service discovery."""
        status = await self._own_status() or await self._ask_leader(GET_STATUS, Empty())
        return json_page(
            [
                {
                    "targets": [each.address],
                    "labels": {"role": _role(each), "service": each.name, "host": host_of(each)},
                }
                for each in _members(status)
                if not each.lost
            ]
        )

    async def _own_status(self) -> Status | None:
        try:
            return await self.handlers.ask(GET_STATUS, Empty())
        except RpcError as error:
            if error.code != Code.NOT_LEADER:
                raise
            return None

    async def _ask_leader(self, method: Method[RequestT, ReplyT], request: RequestT) -> ReplyT:
        leader = await self._store.transact(read_leader, timeout_seconds=_ASK_SECONDS)
        if not leader.address:
            raise RpcError(Code.UNAVAILABLE, "no manager leads yet")
        reply = await self._channels.call(
            leader.address, method, request, timeout_seconds=_ASK_SECONDS
        )
        return reply.message


def cluster_metrics(status: Status) -> Iterator[Metric]:
    yield gauge("cluster_healthy", "1 if every chain has all its replicas.", status.healthy)
    yield gauge("cluster_writable", "1 if every chain and meta take writes.", status.writable)
    yield gauge("cluster_hindered", "1 if no disk is given a lease.", bool(status.hindrance))

    healths = Counter(_healths(status))
    by_health = {(health,): healths[health] for health in _HEALTHS}
    yield gauges("cluster_chains", "Chains, by their serving replicas.", ["health"], by_health)
    members = _members(status)
    states = Counter(_disk_state(each) for each in members if each.role == STORAGE)
    by_state = {(state,): states[state] for state in _DISK_STATES}
    yield gauges("cluster_disks", "Disks, by state.", ["state"], by_state)
    # Only these, so that a large cluster's leader has little to write. The labels differ from a
    # target's, which here are the manager's own.
    down = {
        (each.name, _role(each), _disk_state(each) if each.role == STORAGE else "down"): 1
        for each in members
        if each.state == "down"
    }
    labels = ["member", "member_role", "state"]
    yield gauges("cluster_member_down", "1 for each service that is down.", labels, down)

    copying = status.copying
    replicas = {("running",): copying.running, ("waiting",): copying.waiting}
    yield gauges("cluster_copying_replicas", "Replicas to resync or move.", ["state"], replicas)
    yield gauge("cluster_copying_left_bytes", "What they have left to copy.", copying.left_bytes)
    yield gauge("cluster_copying_blocked", "1 if a replica cannot move.", bool(copying.obstacle))


def _members(status: Status) -> list[Service]:
    """One for each name: a replaced disk is listed beside its successor for a while."""
    down_first = sorted(status.services, key=lambda each: each.state != "down")
    return list({(each.role, each.name): each for each in down_first}.values())


def _role(service: Service) -> str:
    return Role.Name(service.role).lower()


def _disk_state(disk: Service) -> str:
    if disk.state != "down":
        return "draining" if disk.draining else "up"
    return "lost" if disk.lost else "held" if disk.held_until else "down"


def _healths(status: Status) -> Iterator[str]:
    # A replica whose service has gone silent is listed as serving until its lease is outwaited.
    up = {each.disk for each in status.services if each.role == STORAGE and each.state != "down"}
    for chain in status.routing.chains:
        serving = sum(each.state == SERVING and each.disk in up for each in chain.replicas)
        if serving >= replica_count(chain):
            yield "whole"
        else:
            yield "degraded" if serving >= chain.quorum else "read_only" if serving else "down"
