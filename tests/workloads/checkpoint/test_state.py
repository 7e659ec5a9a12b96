"""States as training scripts really build them."""

import pytest
import torch

from emberfs.workloads.checkpoint import CheckpointError, CheckpointManager

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=["save", "async_save"])
def carry(request, fs, root):
    def carry(saved, loaded, **options):
        with CheckpointManager(fs, root) as manager:
            getattr(manager, request.param)(1, saved)
            manager.load(loaded, **options)
        return loaded

    return carry


def test_values_under_keys_that_are_not_strings_are_loaded(carry):
    def state(value):
        return {"seen": {0: value, None: {(1, 2): (value, None)}}, 7: value, "all": [{3: value}]}

    assert carry(state(5), state(0)) == state(5)


def test_keys_that_are_stored_under_one_name_are_refused(carry):
    with pytest.raises(CheckpointError, match=r"both be stored as 'seen\.1'"):
        carry({"seen": {1: "a", "1": "b"}}, {})


@pytest.mark.parametrize("wrap", [lambda x: {"inner": x}, lambda x: [x, 1], lambda x: ([x], 1)])
def test_models_and_tensors_within_containers_are_loaded_in_place(carry, wrap):
    saved, model, hidden = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.zeros(2)
    state = {"models": wrap(model), "hidden": wrap(hidden)}
    carry({"models": wrap(saved), "hidden": wrap(torch.ones(2))}, state)
    assert torch.equal(model.weight, saved.weight) and hidden.tolist() == [1, 1]
    assert state["models"] == wrap(model)


def test_plain_lists_and_tuples_are_replaced_whatever_their_length(carry):
    saved = {"losses": [1.0, 2.0], "best": (3, [None]), "pairs": [(1, {2: 3})]}
    assert carry(saved, {"losses": [], "best": None, "pairs": [(0, {})] * 2}) == saved


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_new_optimizer_gets_its_saved_moments(carry, kind, strict):
    def job():
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
        model[0].bias.requires_grad_(False)
        optimizer = kind([{"params": layer.parameters()} for layer in model], lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
            schedule.step()
        return [weight.tolist() for weight in model.parameters()], schedule.state_dict()

    train(**(unbroken := job()))
    resumed = carry(unbroken, job(), strict=strict)
    assert train(**resumed) == train(**unbroken)
