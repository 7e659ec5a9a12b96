"""Scenarios for one chain on disks 1, 2 and 3, with a quorum of 2."""

import pytest

from emberfs.chains.table import Route
from emberfs.chunk import chain_of
from emberfs.manager.transitions import Facts, advance, to_blame
from emberfs.proto.common_pb2 import Content
from emberfs.proto.manager_pb2 import SERVING, Chain, ChainEvent, Replica, ReplicaState

HEALTHY = Chain(
    id=1,
    version=1,
    quorum=2,
    replicas=[Replica(disk=disk, state=SERVING, keeper=True) for disk in (1, 2, 3)],
)


def after(*steps, chain=HEALTHY):
    for facts in steps:
        chain = advance(chain, facts)
    return chain


def states(chain):
    return " ".join(f"{r.disk}:{ReplicaState.Name(r.state).lower()}" for r in chain.replicas)


def synced(disk, up):
    return Facts(up=up, events=[(disk, ChainEvent.SYNCED)])


ONE_BY_ONE = Facts(up=[1, 2], down=[3]), Facts(up=[1], down=[2, 3]), Facts(down=[1, 2, 3])


def test_a_disk_whose_lease_may_still_run_keeps_its_place():
    assert advance(HEALTHY, Facts(up=[1, 2])) is HEALTHY


def test_a_returning_head_joins_at_the_end_and_serves_only_once_synced():
    chain = after(Facts(up=[2, 3], down=[1]), Facts(up=[1, 2, 3]))
    assert states(chain) == "2:serving 3:serving 1:syncing"
    assert advance(chain, synced(2, [1, 2, 3])) is chain
    chain = advance(chain, synced(3, [1, 2, 3]))
    assert (states(chain), chain.version) == ("2:serving 3:serving 1:serving", 4)


def test_replicas_sync_one_at_a_time():
    chain = after(*ONE_BY_ONE[:2], Facts(up=[1, 2, 3]))
    assert states(chain) == "1:serving 2:syncing 3:waiting"
    assert not Route.of(chain).writable


def test_a_replica_that_missed_acknowledged_writes_cannot_restart_the_chain():
    chain = after(*ONE_BY_ONE, Facts(up=[3], down=[1, 2]))
    assert states(chain) == "1:last_serving 2:last_serving 3:waiting"


@pytest.mark.parametrize("disk", [1, 2])
def test_any_of_the_last_quorum_may_restart_the_chain(disk):
    route = Route.of(after(*ONE_BY_ONE, Facts(up=[disk], down=[3 - disk, 3])))
    assert (route.serving, route.may_commit, route.writable) == ((disk,), True, False)


def test_a_lone_replica_shows_a_pending_update_only_once_no_other_can_restart_without_it():
    alone = after(*ONE_BY_ONE[:2])
    assert not Route.of(alone).may_commit
    ahead = advance(alone, Facts(up=[1], down=[2, 3], events=[(1, ChainEvent.UNSETTLED)]))
    assert Route.of(ahead).may_commit
    assert Route.of(after(ONE_BY_ONE[2], Facts(up=[2], down=[1, 3]), chain=ahead)).serving == ()


def test_an_empty_disk_is_a_new_replica():
    chain = after(Facts(up=[2, 3, 9], down=[1], replacements={1: 9}))
    assert states(chain) == "2:serving 3:serving 9:syncing"


def test_empty_disks_never_restart_a_chain_and_the_last_real_one_keeps_its_place():
    emptied = Facts(up=[7, 8, 9], down=[1, 2, 3], replacements={1: 7, 2: 8, 3: 9})
    chain = after(emptied, emptied)
    assert states(chain) == "3:last_serving 7:waiting 8:waiting"
    assert Route.of(advance(chain, Facts(up=[3, 7, 8]))).serving == (3,)


def test_a_disk_restored_from_an_old_copy_cannot_restart_the_chain():
    chain = after(ONE_BY_ONE[2], Facts(outdated=[1]), Facts(up=[1], down=[2, 3]))
    assert Route.of(chain).serving == ()


def test_an_operator_can_accept_the_loss():
    chain = after(*ONE_BY_ONE, Facts(up=[3], down=[1, 2], accept_loss=True))
    assert Route.of(chain).serving == (3,)
    assert Route.of(after(ONE_BY_ONE[2], Facts(up=[1], down=[2, 3]), chain=chain)).serving == ()


def test_a_replica_that_reaches_no_successor_costs_at_most_one_of_them():
    assert to_blame(HEALTHY, 1) == 2
    chain = after(Facts(up=[1, 2, 3], resting=[2], events=[(2, ChainEvent.BROKEN)]))
    assert states(chain) == "1:serving 3:serving 2:waiting"
    assert to_blame(chain, 1) == 1


def test_the_chain_of_a_chunk_is_frozen():
    content = Content(chains=[5, 9, 2])
    assert [chain_of(content, index) for index in (0, 1, 2, 3, 2**40)] == [5, 9, 2, 5, 9]
