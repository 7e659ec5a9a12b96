"""The figures of `python -m benchmarks.placement`, on a smaller cluster.

With 45 hosts of 4 disks, two hosts share as many chains on average as with 180 of 16.
"""

from random import Random

import pytest

from emberfs.manager.planner import lay_out
from tests.support.placement import TIB, cluster


@pytest.fixture(
    scope="module",
    params=[{}, {"racks": 15}, {"capacities": (TIB, 2 * TIB)}],
    ids=["equal", "racks", "mixed"],
)
def model(request):
    model = cluster(45, 4, **request.param)
    model.lay_out()
    model.write(Random(1), TIB / 48)
    model.replan()
    return model


def test_a_failed_hosts_reads_spread_over_the_others(model):
    by_host, _ = model.extra_read_ratios()
    # Two small hosts among large ones share 1.9 chains on average, so a third is 1.6 times that.
    mixed = len({disk.capacity_bytes for disk in model.disks.values()}) > 1
    assert by_host <= (1.7 if mixed else 1.5)


def test_a_new_host_gets_its_share_and_little_else_moves(model):
    model = model.copy()
    added = model.add_host("new", 4, rack=model.disks[1].rack)
    assert model.moved_bytes(model.replan()) <= 1.2 * model.fair_share_bytes(added)
    assert model.fill_ratio() < 1.15
    assert model.is_still()


def test_draining_a_host_moves_little_else(model):
    model = model.copy()
    leaving, used = model.disks_of("h0"), model.used()
    model.drain(leaving)
    assert model.moved_bytes(model.replan()) <= 1.2 * sum(used[disk] for disk in leaving)
    assert model.fill_ratio() < 1.15
    assert model.is_still()


def test_long_work_pauses_often():
    disks = list(cluster(20, 4).disks.values())
    pauses = sum(1 for _ in lay_out(disks, 3))
    assert pauses > 8 * len(disks) / 20
