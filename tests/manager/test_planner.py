"""The planner's rules, one scenario each."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from emberfs.manager.planner import Placed, Plan, finish, lay_out, plan
from emberfs.proto.manager_pb2 import Move
from tests.support.placement import MIB, TIB, Model, cluster


def filled(model, mean_bytes=TIB / 100, replicas=3, seed=0):
    model.lay_out(replicas)
    model.write(Random(seed), mean_bytes)
    model.replan()
    return model


def domains(model, kind):
    """The ways in which chains are split over hosts or racks, such as (1, 2)."""
    return {
        tuple(sorted(Counter(getattr(model.disks[d], kind) for d in chain.disks).values()))
        for chain in model.chains
    }


@pytest.mark.parametrize(
    ("hosts", "racks", "over_hosts", "over_racks"),
    [
        (1, 0, (4,), (4,)),
        (2, 0, (2, 2), (4,)),
        (3, 0, (1, 1, 2), (4,)),
        (6, 2, (1, 1, 1, 1), (2, 2)),
        (6, 4, (1, 1, 1, 1), (1, 1, 1, 1)),
    ],
)
def test_replicas_lie_as_far_apart_as_they_can(hosts, racks, over_hosts, over_racks):
    model = cluster(hosts, 4, racks)
    model.lay_out(4)
    assert len(model.chains) == 8 * len(model.disks)
    assert domains(model, "host") == {over_hosts}
    assert domains(model, "rack") == {over_racks}


def test_a_first_table_evens_out_replicas_pairs_and_heads():
    model = cluster(12, 1)
    model.lay_out()
    assert set(model.counts().values()) == {24}
    pairs = Counter(pair for c in model.chains for pair in combinations(sorted(c.disks), 2))
    assert len(pairs) == 66 and max(pairs.values()) - min(pairs.values()) <= 2
    heads = Counter(chain.disks[0] for chain in model.chains)
    assert len(heads) == 12 and set(heads.values()) <= {7, 8, 9}


def test_a_stripe_over_consecutive_chains_uses_different_disks():
    model = cluster(12, 4)
    model.lay_out()
    stripes = [model.chains[first : first + 8] for first in range(len(model.chains) - 7)]
    disks = [len({disk for chain in stripe for disk in chain.disks}) for stripe in stripes]
    assert sum(disks) / len(disks) > 23  # Of 24; chains at random would use 19.


def test_shares_follow_capacity():
    model = filled(cluster(8, 2, capacities=(TIB, 2 * TIB)))
    counts = model.counts()
    for disk in model.disks.values():
        assert counts[disk.id] == pytest.approx(16 * disk.capacity_bytes / TIB, abs=2)
    assert model.fill_ratio() < 1.15


def test_three_unequal_hosts_keep_a_replica_each_and_come_to_rest():
    model = filled(cluster(3, 2, capacities=(TIB, 2 * TIB, 10 * TIB)))
    assert domains(model, "host") == {(1, 1, 1)}
    assert model.is_still()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("joins", [(3,), (1, 1, 1)], ids=["at once", "one by one"])
@pytest.mark.parametrize("one_host", [True, False], ids=["one host", "six hosts"])
def test_growing_from_three_disks_to_six_and_draining_two_stays_even(one_host, joins, seed):
    rng = Random(seed)
    model = cluster(1, 3) if one_host else cluster(3, 1)
    filled(model, rng.uniform(100, 300) * MIB / 72, seed=seed)

    def run_a_few_moves():
        planned = model.plan()
        model.apply(replace(planned, moves=planned.moves[: rng.randint(1, 12)]))
        return planned.moves

    for disks in joins:
        for _ in range(disks):
            model.add_host("h0" if one_host else f"h{len(model.disks)}")
        run_a_few_moves()
    assert not all(run_a_few_moves() for _ in range(40))
    assert len(model.chains) == 48
    assert model.fill_ratio() < 1.15

    leaving = rng.sample(sorted(model.disks), 2)
    model.drain(leaving)
    assert not all(run_a_few_moves() for _ in range(40))
    assert not model.counts().keys() & set(leaving)
    assert model.fill_ratio() < 1.15


@pytest.mark.parametrize("file_bytes", [1000, MIB, 64 * MIB])
def test_a_few_files_that_land_unevenly_move_nothing(file_bytes):
    model = cluster(6, 1)
    model.lay_out()
    for chain in [chain for chain in model.chains if 1 in chain.disks][:8]:
        model.chains[chain.chain] = replace(chain, size_bytes=file_bytes)
    assert model.is_still()


def test_disks_that_join_an_empty_cluster_share_its_old_chains_too():
    model = filled(cluster(3, 1), 1000)
    added = [model.add_host(host)[0] for host in "abc"]
    model.replan()
    old = Counter(disk for chain in model.chains[:24] for disk in chain.disks)
    assert [old[disk] for disk in added] == [12, 12, 12]
    assert set(model.counts().values()) == {24}


def test_each_replica_count_has_a_table_that_grows_and_never_shrinks():
    model = cluster(4, 1)
    for replicas in 3, 1:
        model.lay_out(replicas)
    model.add_host("new")
    model.replan()
    assert Counter(len(chain.disks) for chain in model.chains) == {3: 40, 1: 40}
    model.drain([1])
    assert not model.replan().new_chains


def test_a_new_host_parts_replicas_that_had_to_share_one():
    model = filled(cluster(2, 2))
    model.add_host("new", 2)
    moves = model.replan().moves
    assert sum(step.reason == Move.SPREAD for step in moves) == 32
    assert domains(model, "host") == {(1, 1, 1)}


@pytest.mark.parametrize("trouble", [{"accepts": False}, {"capacity_bytes": MIB}])
def test_a_host_that_is_down_or_full_makes_no_chain_double_up(trouble):
    model = filled(cluster(3, 2))
    model.change(model.disks_of("h2"), **trouble)
    model.add_host("h0", 2)
    planned = model.replan()
    assert planned.moves and not planned.new_chains
    assert domains(model, "host") == {(1, 1, 1)}


def test_a_replica_that_must_leave_doubles_up_rather_than_stay():
    model = filled(cluster(3, 2))
    model.drain(model.disks_of("h2"))
    assert not model.replan().stuck
    assert domains(model, "host") == {(1, 2)}


def test_chains_with_the_fewest_safe_replicas_move_first():
    model = filled(cluster(8, 1))
    model.drain([1, 2])
    moves = [step for step in model.plan().moves if step.reason == Move.DRAIN]
    at_risk = [len({1, 2} & set(model.chains[step.chain].disks)) for step in moves]
    assert at_risk[0] == 2 and at_risk == sorted(at_risk, reverse=True)


def test_a_replica_without_a_spare_disk_is_stuck():
    model = filled(cluster(3, 1))
    model.drain([2])
    planned = model.plan()
    assert not planned.moves
    assert [(stuck.disk, stuck.cause) for stuck in planned.stuck] == [(2, "disks")] * 24


def test_draining_fills_a_disk_to_95_percent_and_no_further():
    model = cluster(2, 1, capacities=(100 * MIB,))
    model.chains = [Placed(number, (1 + number % 2,), 2 * MIB) for number in range(60)]
    model.drain([1])
    planned = model.replan()
    assert model.used()[2] == 94 * MIB
    assert [stuck.cause for stuck in planned.stuck] == ["space"] * 13


def test_a_nearly_full_disk_is_relieved_of_a_gap_that_is_fine_elsewhere():
    def moves(*fills):
        model = cluster(2, 1, capacities=(100 * MIB,))
        for disk, fill in enumerate(fills, 1):
            model.chains += [Placed(len(model.chains) + n, (disk,), MIB) for n in range(fill)]
        return model.plan().moves

    assert not moves(70, 64)
    assert {(step.source, step.target) for step in moves(92, 85)} == {(1, 2)}


def test_no_chains_need_no_plan():
    assert Model().plan() == cluster(3, 1).plan() == Plan([], [], [])


def test_impossible_input_is_refused():
    disks = list(cluster(2, 1).disks.values())
    with pytest.raises(ValueError, match="3 replicas on 2 disks"):
        finish(lay_out(disks, 3))
    for members in (1, 1), (1, 9), ():
        with pytest.raises(ValueError, match="chain 7"):
            finish(plan(disks, [Placed(7, members, 0)]))
