import random
import tracemalloc
from collections import Counter
from itertools import islice, product, zip_longest

import numpy as np
import pytest

from emberfs.workloads.data import ShuffleSampler
from emberfs.workloads.data.permutation import Permutation

VECTORS = {
    (10, 0, 0): [6, 7, 2, 0, 3],
    (4096, 1, 2): [1850, 1597, 184, 724, 2792],
    (4097, 1, 2): [1496, 1572, 2415, 1783, 1552],
    (10**9, 7, 3): [491171431, 180183515, 540880864, 892017837, 678508847],
    (2**62, -1, 0): [
        4284849089605439178,
        2604886837049492142,
        3651911064939558318,
        1855166745952985785,
        3296212087467055785,
    ],
}


def ranks(size, world_size, **options):
    return [
        ShuffleSampler(size, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def dealt(shares):
    return [index for turn in zip_longest(*shares) for index in turn if index is not None]


def assert_uniform(counts):
    """Chi-squared lies within five standard deviations of its mean."""
    counts = np.ravel(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def test_the_order_is_frozen():
    for (size, seed, epoch), first in VECTORS.items():
        sampler = ShuffleSampler(size, seed=seed)
        sampler.set_epoch(epoch)
        assert list(islice(sampler, 5)) == first


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4095, 4096, 4097, 4225, 8191, 10_000, 65_537])
def test_each_pass_is_another_permutation(size):
    sampler = ShuffleSampler(size)
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 4 or first != second
    assert list(ShuffleSampler(size, shuffle=False)) == list(range(size))


def test_all_orders_of_a_few_samples_are_equally_likely():
    orders = Counter(tuple(Permutation(5, 0, epoch).at(np.arange(5))) for epoch in range(3000))
    assert len(orders) == 120
    assert_uniform(list(orders.values()))


@pytest.mark.parametrize("size", [4097, 5003, 2**20 + 1, 10**9 + 7])
def test_neighbours_land_independently(size):
    grid_side = int(size**0.5)
    for step in (1, grid_side, grid_side + 1):
        positions = np.arange(min(size - step, 4000))
        near, low, apart = np.zeros((16, 16)), np.zeros((8, 8)), np.zeros(64)
        for seed in range(8):
            order = Permutation(size, seed, 0)
            one, other = order.at(positions), order.at(positions + step)
            np.add.at(near, (one * 16 // size, other * 16 // size), 1)
            np.add.at(low, (one % 8, other % 8), 1)
            np.add.at(apart, (one - other) % size * 64 // size, 1)
        for counts in (near, low, apart):
            assert_uniform(counts)


def test_a_billion_samples_shuffle_and_resume_in_constant_memory():
    tracemalloc.start()
    try:
        sampler = ShuffleSampler(10**9)
        sampler.load_state_dict({**sampler.state_dict(), "position": 10**9 - 20_000})
        last = np.fromiter(iter(sampler), np.int64)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 << 20
    assert len(set(last)) == 20_000
    assert_uniform(np.bincount(last // 10**7))


def test_resuming_on_other_numbers_of_ranks_loses_and_repeats_nothing():
    chance = random.Random(1)
    for size in [*range(30), 1000, 9973]:
        state, seen = ShuffleSampler(size).state_dict(), []
        for last in (False, False, False, True):
            samplers = ranks(size, chance.randint(1, 7), remainder="keep")
            steps = None if last else chance.randint(0, size // 8)
            for sampler in samplers:
                sampler.load_state_dict(state)
                sampler.set_epoch(0)
            seen += dealt([list(islice(sampler, steps)) for sampler in samplers])
            state = samplers[0].state_dict()
        assert seen == list(ShuffleSampler(size))


def test_the_remainder_is_padded_dropped_or_kept():
    for size, world_size in product([1, 2, 9, 10, 11], [1, 3, 5]):
        order = list(ShuffleSampler(size))
        for remainder, expected in {
            "pad": (order * 5)[: size + -size % world_size],
            "drop": order[: size - size % world_size],
            "keep": order,
        }.items():
            samplers = ranks(size, world_size, remainder=remainder)
            shares = list(map(list, samplers))
            assert dealt(shares) == expected
            assert list(map(len, shares)) == list(map(len, samplers))


def test_a_state_from_between_passes_begins_the_next():
    sampler, resumed = ShuffleSampler(50), ShuffleSampler(50)
    list(sampler)
    resumed.load_state_dict(sampler.state_dict())
    assert resumed.epoch == 1
    assert list(resumed) == list(sampler)


def test_a_chosen_epoch_repeats():
    sampler = ShuffleSampler(50)
    sampler.set_epoch(3)
    assert list(sampler) == list(sampler) != list(ShuffleSampler(50))


def test_the_rank_comes_from_torchruns_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(ShuffleSampler(6, shuffle=False)) == [1, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"samples": 11}, "samples=11"),
        ({"seed": 1}, "seed=1"),
        ({"position": 11}, "no position 11"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    sampler = ShuffleSampler(10)
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(sampler.state_dict() | change)


def test_counting_epochs_from_zero_again_after_a_resume_is_refused():
    sampler = ShuffleSampler(10)
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 2, "position": 4})
    sampler.set_epoch(0)
    with pytest.raises(ValueError, match=r"in epoch 2, but set_epoch\(0\)"):
        list(sampler)


def test_a_guess_that_would_give_all_ranks_the_same_samples_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="give rank too"):
        ShuffleSampler(8, world_size=4)
    early = ShuffleSampler(8)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="made before the group of 2"):
        list(early)
    assert len(list(ShuffleSampler(8, world_size=2))) == 4
    assert len(list(ShuffleSampler(8, world_size=1))) == 8
