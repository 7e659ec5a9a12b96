"""Scenarios for moving the replica on disk 1 of a chain on disks 1, 2 and 3 to disk 4."""

from dataclasses import replace
from random import Random

import pytest

from emberfs.manager.transitions import Facts, advance, begin_move, may_resign
from emberfs.proto.chains import replica_count
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import SERVING, ChainEvent, Move
from tests.manager.test_transitions import HEALTHY, after, states, synced

ALL = [1, 2, 3, 4]
MOVING = begin_move(HEALTHY, Move(source=1, target=4, reason=Move.DRAIN))
COPIED = after(synced(3, ALL), chain=MOVING)
RESIGNED = Facts(up=ALL, events=[(1, ChainEvent.BROKEN)], resting=[1])


def test_the_source_serves_until_the_target_does_and_it_has_resigned():
    assert states(MOVING) == "1:serving 2:serving 3:serving 4:syncing"
    assert not may_resign(MOVING, ALL)
    assert after(Facts(up=ALL), chain=COPIED) is COPIED and may_resign(COPIED, ALL)
    done = after(RESIGNED, chain=COPIED)
    assert states(done) == "2:serving 3:serving 4:serving" and not done.HasField("move")


def test_the_source_is_not_asked_to_resign_while_another_replica_is_silent():
    assert not may_resign(COPIED, [1, 3, 4])


def test_a_source_that_resigns_as_another_replica_dies_is_taken_back():
    both = Facts(up=[1, 3, 4], down=[2], events=RESIGNED.events, resting=[1])
    chain = after(both, Facts(up=[1, 3, 4], down=[2]), chain=COPIED)
    assert states(chain) == "3:serving 4:serving 1:syncing 2:offline"


def test_a_returning_replica_syncs_before_the_target():
    chain = after(Facts(up=[1, 3, 4], down=[2]), Facts(up=ALL), chain=MOVING)
    assert states(chain) == "1:serving 3:serving 2:syncing 4:waiting"


def test_a_target_that_restarts_keeps_its_move_and_one_that_is_lost_does_not():
    away = after(Facts(up=[1, 2, 3], down=[4]), chain=MOVING)
    assert states(after(Facts(up=ALL), chain=away)) == states(MOVING)
    cancelled = after(Facts(up=[1, 2, 3], down=[4], lost=[4]), chain=away)
    assert cancelled.replicas == HEALTHY.replicas and not cancelled.HasField("move")


def test_a_move_under_way_replaces_a_replica_that_is_lost():
    chain = after(Facts(up=[1, 3, 4], down=[2], lost=[2]), chain=MOVING)
    assert chain.move == Move(source=2, target=4, reason=Move.HEAL)
    done = Facts(up=[1, 3, 4], down=[2], lost=[2], events=[(3, ChainEvent.SYNCED)])
    assert states(after(done, chain=chain)) == "1:serving 3:serving 4:serving"


def test_a_drain_does_not_wait_for_a_dead_disk_that_is_drained_too():
    facts = Facts(up=[1, 3, 4], down=[2], draining=[1, 2])
    chain = after(facts, replace(facts, events=[(3, ChainEvent.SYNCED)]), chain=MOVING)
    assert states(chain) == "1:serving 3:serving 4:serving" and not chain.HasField("move")


def test_a_chain_heals_though_it_takes_two_moves_to_regain_its_quorum():
    facts = Facts(up=[3, 4, 5], down=[1, 2], lost=[1, 2])
    chain = after(facts, chain=changed(HEALTHY, quorum=3))
    for source, target, sender in (1, 4, 3), (2, 5, 4):
        chain = begin_move(chain, Move(source=source, target=target, reason=Move.HEAL))
        chain = after(facts, replace(facts, events=[(sender, ChainEvent.SYNCED)]), chain=chain)
    assert states(chain) == "3:serving 4:serving 5:serving" and not chain.HasField("move")


def test_a_lost_target_that_has_served_makes_way_only_while_another_replica_serves():
    chain = after(Facts(up=[3], down=[1, 2, 4], lost=[4]), chain=COPIED)
    assert states(chain) == "3:serving 1:last_serving 2:last_serving"
    assert after(Facts(down=ALL, lost=ALL), chain=COPIED).HasField("move")


def test_healing_stops_when_the_lost_disk_is_back_first():
    short = after(Facts(up=[2, 3, 4], down=[1]))
    chain = begin_move(short, Move(source=1, target=4, reason=Move.HEAL))
    chain = after(Facts(up=[2, 3, 4], down=[1], lost=[1]), Facts(up=ALL), chain=chain)
    assert states(after(synced(3, ALL), chain=chain)) == "2:serving 3:serving 1:serving"


@pytest.mark.parametrize("replaced", [1, 4])
def test_an_empty_disk_in_place_of_either_end_leaves_three_replicas(replaced):
    up = [disk for disk in [*ALL, 9] if disk != replaced]
    chain = after(Facts(up=up, down=[replaced], replacements={replaced: 9}), chain=MOVING)
    assert sorted(r.disk for r in chain.replicas) == up[:3] and not chain.HasField("move")


def test_no_facts_make_a_move_drop_a_replica_that_is_needed():
    random, ended = Random(0), 0
    for _ in range(2000):
        chain = MOVING
        while chain.HasField("move"):
            down = [disk for disk in ALL if random.random() < 0.2]
            kinds = ChainEvent.SYNCED, ChainEvent.SYNCED, ChainEvent.BROKEN, ChainEvent.UNSETTLED
            facts = Facts(
                up=[disk for disk in ALL if disk not in down],
                down=down,
                lost=[disk for disk in down if random.random() < 0.3],
                events=[(random.choice(ALL), random.choice(kinds))],
            )
            before, chain = chain, advance(chain, facts)
            assert replica_count(chain) == 3
        (dropped,) = [r for r in before.replicas if all(r.disk != s.disk for s in chain.replicas)]
        stopped = dropped.disk in down or (dropped.disk, ChainEvent.BROKEN) in facts.events
        assert dropped.state != SERVING or stopped
        keepers = [replica for replica in chain.replicas if replica.keeper]
        handed_over = dropped.disk in facts.lost and keepers[0].state == SERVING
        assert len(keepers) >= chain.quorum or handed_over
        ended += dropped.disk == 1
    assert ended > 100
