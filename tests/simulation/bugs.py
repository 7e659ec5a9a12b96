"""Bugs to plant, one at a time, to show that the simulator would find them.

Each patches production code, and names the faults that bring it out and the complaint it earns.
"""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from emberfs.manager import liveness, transitions
from emberfs.meta import executor, keys, sessions
from emberfs.proto.manager_pb2 import SERVING, ChainEvent, StoredChains
from emberfs.runtime.tasks import Tasks
from emberfs.storage import heartbeat, resync
from emberfs.storage.commits import Committer
from emberfs.storage.engine import Engine
from emberfs.storage.head import Head
from emberfs.storage.node import Node
from emberfs.storage.reads import Reads
from emberfs.storage.replica import Replica

BUGS = {}

_COMMON = {"disks": 3, "replicas": 3, "quorum": 2, "clients": 3, "capacity_blocks": 4096}
_COMMON |= {"reshapings": 0}
_ONE_CHAIN = {"files": 1, "stripe": 1, "probing": 1, "operations": {"overwrite": 1, "read": 2}}
_STORAGE = {"victims": {"storage": 1}}


@dataclass(frozen=True, slots=True)
class Bug:
    plant: Callable
    """Takes a pytest.MonkeyPatch."""
    complaint: str
    """A regular expression."""
    focus: dict
    """Overrides of the Plan."""


def _bug(complaint, **focus):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, complaint, _COMMON | focus)

    return register


_STALE_DATA = "chunk .* not linearizable"


@_bug(_STALE_DATA, faults={"bad_network": 1}, long_faults=0, disk_seconds=0.0002, **_ONE_CHAIN)
def committed_data_served_while_a_version_is_pending(patch):
    """The tail may have committed the new version, and shown it, already."""
    carry, start = Replica.carry, Reads.__init__
    committed = {}

    async def carry_and_keep_the_old(self, update, payload, steps):
        engine, changed = self.node.engine, [step.change.key for step in steps]
        old = committed.setdefault(engine, {})
        old.update(zip(changed, engine.disk.get_many(changed), strict=True))
        ticket = engine.space.begin_read()
        try:
            await carry(self, update, payload, steps)
        finally:
            engine.space.end_read(ticket)
            for key in changed:
                del old[key]

    def start_with_a_view_of_the_old(self, node, *others):
        def get_many(wanted):
            old = committed.get(node.engine, {})
            return list(map(old.get, wanted, node.engine.disk.get_many(wanted)))

        engine = _View(node.engine, disk=_View(node.engine.disk, get_many=get_many))
        start(self, _View(node, engine=engine, pending_keys=set()), *others)

    patch.setattr(Replica, "carry", carry_and_keep_the_old)
    patch.setattr(Reads, "__init__", start_with_a_view_of_the_old)


@_bug(_STALE_DATA, faults={"bad_network": 1}, long_faults=0, disk_seconds=0.01, **_ONE_CHAIN)
def pending_data_served_before_the_tail_has_it(patch):
    start = Reads.__init__

    def start_blind(self, node, *others):
        start(self, _View(node, pending_keys=set()), *others)

    patch.setattr(Reads, "__init__", start_blind)


@_bug(_STALE_DATA, faults={"isolate": 1, "split": 1}, long_faults=1, **_ONE_CHAIN, **_STORAGE)
def no_read_lease(patch):
    patch.setattr(Reads, "_check_lease", lambda self: None)


@_bug(_STALE_DATA, faults={"isolate": 1, "split": 1}, long_faults=1, **_ONE_CHAIN, **_STORAGE)
def replica_dropped_before_its_lease_ends(patch):
    patch.setattr(liveness, "DRIFT", 0.4)


@_bug("unusable after the faults|scrub finds", faults={"blackout": 1}, long_faults=0, **_ONE_CHAIN)
def acknowledgement_before_the_sync(patch):
    commit = Committer.commit

    async def commit_and_sync_later(self, entries, pieces=()):
        await self._disk.write(pieces)
        await commit(self, entries)
        if pieces:
            later.spawn(sync_soon(self))

    async def sync_soon(self):
        await asyncio.sleep(0.2)
        await self._disk.sync()

    later = Tasks()
    patch.setattr(Committer, "commit", commit_and_sync_later)


@_bug(_STALE_DATA, faults={"bad_network": 1}, long_faults=0, duplicates=0.5, **_ONE_CHAIN)
def retried_write_applied_twice(patch):
    verdict = Head._verdict

    def forgetful(self, write, before, epoch):
        return verdict(self, write, replace(before, writers=b""), epoch)

    patch.setattr(Head, "_verdict", forgetful)


@_bug(_STALE_DATA, faults={"kill": 1}, long_faults=1, strikes=8, **_ONE_CHAIN, **_STORAGE)
def restart_from_a_stale_replica(patch):
    advance = transitions.advance

    def with_whichever_is_up(chain, facts):
        return advance(chain, replace(facts, accept_loss=True))

    patch.setattr(transitions, "advance", with_whichever_is_up)


@_bug(
    _STALE_DATA,
    faults={"bad_network": 1},
    long_faults=0,
    duplicates=0.5,
    **_ONE_CHAIN | {"operations": {"overwrite": 2, "read": 3, "truncate": 2}},
)
def unfenced_truncate(patch):
    """A late second run cuts what was written after the first."""
    plan_truncate = Head._plan_truncate

    async def whatever_the_epoch(self, request):
        engine = self._engine

        def scan(*bounds):
            return [(key, replace(record, epoch=0)) for key, record in engine.scan(*bounds)]

        (current,) = engine.records([self._epoch_key(request.content)])
        request.epoch = max(request.epoch, current.epoch)
        self._engine = _View(engine, scan=scan)
        try:
            return await plan_truncate(self, request)
        finally:
            self._engine = engine

    patch.setattr(Head, "_plan_truncate", whatever_the_epoch)


@_bug(
    "the lock did not guard the counter",
    faults={"isolate": 1},
    victims={"client": 1},
    operations={"count": 1},
    long_faults=1,
    timeout_seconds=30,
)
def no_session_fence(patch):
    patch.setattr(Node, "is_fenced", lambda self, session: False)


@_bug(f"{_STALE_DATA}|replicas-differ", faults={"kill": 1}, long_faults=1, **_STORAGE)
def resync_skips_a_chunk(patch):
    answer = resync.answer_compare

    async def all_but_the_first(replica, request):
        reply = await answer(replica, request)
        del reply.chunks[:1]
        return reply

    patch.setattr(resync, "answer_compare", all_but_the_first)


@_bug(
    "names in .* not linearizable",
    faults={"bad_kv": 1},
    operations={"create": 2, "rename": 2, "remove": 1, "list": 1},
)
def retried_mutation_applied_twice(patch):
    result, unique = keys.result, itertools.count()

    def key_that_is_never_found(session, request_id):
        return result(session, request_id) + next(unique).to_bytes(4)

    patch.setattr(executor, "keys", _View(keys, result=key_that_is_never_found))


@_bug("garbage at", faults={"rot": 1}, **_ONE_CHAIN)
def no_checksum_check_before_a_merge(patch):
    read = Engine.read

    async def trusting(self, extents, **options):
        return replace(await read(self, extents, **options), bad=[])

    patch.setattr(Engine, "read", trusting)


@_bug(
    f"{_STALE_DATA}|an open file was collected",
    faults={"kv_outage": 1},
    long_faults=0,
    strikes=8,
    operations={"create": 2, "remove": 1, "visit": 4},
)
def open_file_collected(patch):
    """Its reader gets zeros."""

    async def nothing(transaction):
        return set()

    patch.setattr(sessions, "held_inodes", nothing)


_MOVES = {"reshapings": 4, "reshapes": {"join": 1, "drain": 2}, "move_bytes_per_second": 0}


@_bug(_STALE_DATA, faults={"isolate": 1}, **_ONE_CHAIN | _MOVES | _STORAGE)
def source_dropped_while_it_holds_a_lease(patch):
    advance = transitions.advance

    def without_asking(chain, facts):
        if chain.HasField("move") and all(r.state == SERVING for r in chain.replicas):
            facts = replace(facts, events=[(chain.move.source, ChainEvent.BROKEN)])
        return advance(chain, facts)

    patch.setattr(transitions, "advance", without_asking)


@_bug(f"{_STALE_DATA}|replicas-differ", faults={"bad_network": 1}, **_ONE_CHAIN | _MOVES)
def target_serves_before_it_has_synced(patch):
    begin_move = transitions.begin_move

    def at_once(chain, move):
        after = begin_move(chain, move)
        after.replicas[-1].state = SERVING
        return after

    patch.setattr(transitions, "begin_move", at_once)


@_bug(
    f"{_STALE_DATA}|replicas-differ",
    faults={"bad_network": 1},
    **_ONE_CHAIN | _MOVES | {"reshapes": {"join": 2, "drain": 1, "restore": 2}},
)
def restored_table_taken_on_trust(patch):
    patch.setattr(heartbeat, "StoredChains", lambda chains: StoredChains())


@_bug(
    "intact copy|damaged-chunk",
    faults={"rot": 2, "power_cut": 1},
    long_faults=1.0,
    heal_after_seconds=0.02,
    strikes=5,
    **_STORAGE | {"replicas": 2},
)
def move_deletes_the_last_good_copy(patch):
    async def give_up(replica, key):
        return True

    patch.setattr(resync, "rescue", give_up)


class _View:
    """An object with some of its attributes replaced."""

    def __init__(self, target, **replaced):
        self.__dict__.update(replaced, _target=target)

    def __getattr__(self, name):
        return getattr(self._target, name)
