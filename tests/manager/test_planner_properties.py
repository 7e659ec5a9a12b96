"""Random clusters through random events: every plan is legal, and plans come to rest."""

from collections import Counter
from itertools import combinations
from random import Random

import pytest

from emberfs.chunk import MAX_REPLICAS
from emberfs.manager.planner import CHAINS_PER_DISK, finish, plan
from emberfs.proto.manager_pb2 import Move
from tests.support.placement import TIB, Model

SEEDS = range(12)


def crowding(model, disks):
    """Pairs on one host, then pairs in one rack."""
    pairs = list(combinations([model.disks[disk] for disk in disks], 2))
    return (
        sum(a.host == b.host for a, b in pairs),
        sum((a.rack or a.host) == (b.rack or b.host) for a, b in pairs),
    )


def add_host(model, rng, racks):
    rack = f"r{rng.randrange(racks)}" if racks else ""
    model.add_host(f"h{len(model.disks)}", rng.randint(1, 3), rng.choice([1, 1, 2, 5]) * TIB, rack)


def random_cluster(rng, racks):
    model = Model()
    for _ in range(rng.randint(1, 5)):
        add_host(model, rng, racks)
    possible = range(1, min(len(model.disks), MAX_REPLICAS) + 1)
    for replicas in rng.sample(possible, min(len(possible), rng.randint(1, 2))):
        model.lay_out(replicas)
    return model


def disturb(model, rng, racks, fill):
    staying = [disk.id for disk in model.disks.values() if not disk.must_leave]
    model.change(staying, accepts=True)
    event = rng.choice(["join", "join", "drain", "down", "none"])
    if event == "join":
        add_host(model, rng, racks)
    elif event == "drain" and len(staying) > 2:
        model.drain(rng.sample(staying, rng.randint(1, 2)))
    elif event == "down":
        model.change(model.disks_of(model.disks[rng.choice(staying)].host), accepts=False)
    used, counts = model.used(), model.counts()
    room = min((model.disks[disk].capacity_bytes - used[disk]) / counts[disk] for disk in counts)
    model.write(rng, max(room, 0) * fill, rng.choice([0.05, 0.3, 1]))


def check_and_apply(model, planned, rng):
    disks, before, peak = model.disks, list(model.chains), model.used()
    assert len({(step.chain, step.source) for step in planned.moves}) == len(planned.moves)
    assert len({(step.chain, step.target) for step in planned.moves}) == len(planned.moves)
    urgency = [[Move.DRAIN, Move.SPREAD, Move.BALANCE].index(s.reason) for s in planned.moves]
    assert urgency == sorted(urgency)
    draining = {step.chain for step in planned.moves if step.reason == Move.DRAIN}
    for step in planned.moves:
        peak[step.target] += before[step.chain].size_bytes
        assert disks[step.target].accepts and step.target not in before[step.chain].disks
        assert disks[step.source].accepts or disks[step.source].must_leave
        assert (step.reason == Move.DRAIN) == disks[step.source].must_leave
        assert peak[step.target] <= (0.95 if draining else 0.90) * disks[step.target].capacity_bytes
    for step in rng.sample(planned.moves, len(planned.moves)):
        model.move(step)
        if step.chain not in draining:
            now, then = model.chains[step.chain].disks, before[step.chain].disks
            assert crowding(model, now) <= crowding(model, then)
    left = {(c.chain, disk) for c in model.chains for disk in c.disks if disks[disk].must_leave}
    assert left == {(stuck.chain, stuck.disk) for stuck in planned.stuck}
    for chain in planned.new_chains:
        assert len(set(chain)) == len(chain) and all(disks[disk].accepts for disk in chain)
    model.add_chains(planned.new_chains)


@pytest.mark.parametrize("seed", SEEDS)
def test_with_room_to_spare_one_plan_does_all_there_is_to_do(seed):
    rng = Random(seed)
    racks = rng.choice([0, 0, 2, 3])
    model = random_cluster(rng, racks)
    assert model.is_still()
    for _ in range(4):
        disturb(model, rng, racks, rng.choice([0, 1e-8, 0.001, 0.02]))
        check_and_apply(model, model.plan(), rng)
        assert model.is_still()

    staying = [disk.id for disk in model.disks.values() if not disk.must_leave]
    model.change(staying, accepts=True)
    check_and_apply(model, model.plan(), rng)
    tables = Counter(len(chain.disks) for chain in model.chains)
    for replicas in (count for count in tables if count <= len(staying)):
        assert tables[replicas] >= CHAINS_PER_DISK * len(staying)
        best = min(crowding(model, disks) for disks in combinations(staying, replicas))
        assert {crowding(model, c.disks) for c in model.chains if len(c.disks) == replicas} == {
            best
        }


@pytest.mark.parametrize("seed", SEEDS)
def test_short_of_space_and_replanned_midway_plans_still_come_to_rest(seed):
    rng = Random(f"tight {seed}")
    racks = rng.choice([0, 0, 2, 3])
    model = random_cluster(rng, racks)
    for _ in range(3):
        disturb(model, rng, racks, rng.choice([0.5, 0.8]))
        moves = model.plan().moves
        for step in rng.sample(moves, len(moves) // 2):
            model.move(step)
        for _ in range(8):
            planned = model.plan()
            check_and_apply(model, planned, rng)
            if not planned.moves and not planned.new_chains:
                break
        else:
            pytest.fail("the moves never end")


@pytest.mark.parametrize("seed", SEEDS)
def test_neither_a_down_host_nor_a_little_drift_moves_anything(seed):
    rng = Random(f"still {seed}")
    model = random_cluster(rng, 0)
    model.write(rng, TIB / 2000)
    add_host(model, rng, 0)
    model.replan()
    for host in sorted({disk.host for disk in model.disks.values()}):
        down = model.copy()
        down.change(down.disks_of(host), accepts=False)
        assert down.is_still()
    model.drift(rng, 0.03)
    assert model.is_still()


@pytest.mark.parametrize("seed", range(2))
def test_the_order_of_the_input_does_not_matter(seed):
    rng = Random(f"order {seed}")
    model = random_cluster(rng, 2)
    model.write(rng, TIB / 2000)
    add_host(model, rng, 2)
    disks = list(reversed(model.disks.values()))
    assert finish(plan(disks, model.chains[::-1])) == model.plan()
