"""The sampler under real loaders, which prefetch and make iterators of their own accord."""

import pickle
from itertools import islice

import pytest
from torch import distributed
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from emberfs.workloads.data import ShuffleSampler

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SAMPLES = 22
EPOCHS = 3
LOADERS = {
    "no workers": {},
    "no workers, drop_last": {"drop_last": True},
    "workers": {"num_workers": 2},
    "persistent workers, drop_last": {
        "num_workers": 2,
        "persistent_workers": True,
        "drop_last": True,
    },
    "persistent workers, rare snapshots": {
        "num_workers": 1,
        "persistent_workers": True,
        "snapshot_every_n_steps": 4,
    },
}


def make(options, **place):
    sampler = ShuffleSampler(SAMPLES, seed=5, **place)
    return StatefulDataLoader(range(SAMPLES), 4, sampler=sampler, collate_fn=list, **options)


def train(options, sets_epoch, saved=None):
    """Yields each batch, and None after each epoch, with a checkpoint taken there."""
    loader, first_epoch = make(options), 0
    if saved:
        first_epoch, state = pickle.loads(saved)
        loader.load_state_dict(state)
    for epoch in range(first_epoch, EPOCHS):
        if sets_epoch:
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield batch, pickle.dumps((epoch, loader.state_dict()))
        yield None, pickle.dumps((epoch + 1, loader.state_dict()))


@pytest.mark.parametrize("sets_epoch", [True, False])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_that_is_restored_again_and_again_has_the_order_of_an_unbroken_one(kind, sets_epoch):
    options = LOADERS[kind]
    sampler, unbroken = ShuffleSampler(SAMPLES, seed=5), []
    for _ in range(EPOCHS):
        order = list(sampler)[: 20 if "drop_last" in options else None]
        unbroken += [*(order[at : at + 4] for at in range(0, len(order), 4)), None]
    end = unbroken.index(None)
    # Twice within the first epoch, after its last batch, after its end, and then across an end.
    seen, saved = [], None
    for steps in (1, 2, end - 3, 1, end + 3, None):
        run = train(options, sets_epoch, saved)
        for batch, saved in islice(run, steps):  # noqa: B007
            seen.append(batch)
        run.close()
    assert seen == unbroken


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_from_the_last_step_serves_a_run_that_goes_on_with_the_next_epoch(workers):
    loader, resumed = make({"num_workers": workers}), make({"num_workers": workers})
    list(islice(loader, len(loader)))
    resumed.state_dict()  # torch.distributed.checkpoint asks for one to load into.
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert list(resumed) == list(loader)


def test_two_ranks_with_prefetching_workers_resume_as_three():
    seen, options = [], {"num_workers": 1}
    for rank in range(2):
        loader = make(options, rank=rank, world_size=2, remainder="keep")
        seen += next(iter(loader))
    state = loader.state_dict()
    for rank in range(3):
        loader = make(options, rank=rank, world_size=3, remainder="keep")
        loader.load_state_dict(state)
        seen += [index for batch in loader for index in batch]
    assert sorted(seen) == list(range(SAMPLES))


def test_a_plain_loader_resumes_from_the_count_of_samples_consumed():
    sampler, resumed = ShuffleSampler(SAMPLES), ShuffleSampler(SAMPLES)
    loader = DataLoader(range(SAMPLES), 4, sampler=sampler, num_workers=1, prefetch_factor=9)
    first = next(iter(loader)).tolist()
    resumed.load_state_dict(sampler.state_dict(consumed=4))
    assert first + list(resumed) == list(ShuffleSampler(SAMPLES))


def test_the_process_group_decides_the_rank_before_the_environment_does(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert len(ShuffleSampler(SAMPLES)) == SAMPLES
    finally:
        distributed.destroy_process_group()
