"""CheckpointWriter and CheckpointReader, under torch.distributed.checkpoint in one process."""

import errno
import json
import random
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner

import emberfs
from emberfs.workloads.checkpoint import CheckpointReader, CheckpointWriter, fetching

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# The rest are quantized, or placeholders such as bits8 and int3, which torch's planner refuses.
DTYPES = {
    each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
    and not re.fullmatch(r"torch\.(q.*|bits.*|u?int[1-7])", str(each))
}


def save(fs, path, state, **options):
    dcp.save(state, storage_writer=CheckpointWriter(fs, path), **options)


def load(fs, path, state, planner=None, **options):
    dcp.load(state, storage_reader=CheckpointReader(fs, path, **options), planner=planner)
    return state


def failure_of(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*arguments, **options)
    return str(raised.value.failures[0][0])


def data_file(fs, path):
    (name,) = [name for name in fs.listdir(path) if name.endswith(".data")]
    return f"{path}/{name}"


class BoxPlanner(dcp.DefaultLoadPlanner):
    """Loads a part of each saved tensor, as a rank of another sharding would."""

    def __init__(self, starts):
        super().__init__()
        self.starts = starts

    def create_local_plan(self):
        whole = {
            name: torch.empty(item.size, device="meta")
            for name, item in self.metadata.state_dict_metadata.items()
        }
        plan = dcp.default_planner.create_default_local_load_plan(whole, self.metadata)
        plan.items = [
            replace(
                item,
                storage_offsets=torch.Size(self.starts[item.dest_index.fqn]),
                lengths=self.state_dict[item.dest_index.fqn].shape,
            )
            for item in plan.items
        ]
        return plan


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_bit_for_bit_between_any_layouts(fs, root):
    raw, state, loaded = {}, {}, {}
    for dtype in DTYPES:
        top = 2 if dtype == torch.bool else 256
        raw[dtype] = torch.randint(top, (3, 5 * dtype.itemsize), dtype=torch.uint8)
        tensor = raw[dtype].view(dtype)
        state[str(dtype)] = {"plain": tensor, "transposed": tensor.T}
        blank = [torch.zeros_like(raw[dtype]).view(dtype) for _ in range(2)]
        loaded[str(dtype)] = {"plain": blank[0], "transposed": blank[1].T}
    save(fs, root, state)
    load(fs, root, loaded)
    for dtype in DTYPES:
        assert torch.equal(loaded[str(dtype)]["plain"].view(torch.uint8), raw[dtype]), dtype
        assert torch.equal(loaded[str(dtype)]["transposed"].T.view(torch.uint8), raw[dtype]), dtype


def test_odd_tensors_and_objects_come_back_without_knowing_their_shapes(fs, root):
    grid = torch.randn(6, 7)
    tensors = {
        "scalar": grid[1, 2],
        "lone": grid[1:2, 3],
        "empty": grid[:0],
        "expanded": grid[0].expand(4, 7),
        "stepped": grid[::2, 1::3],
        "conjugate": torch.complex(grid, grid).conj(),
        "negative": torch.complex(grid, grid).conj().imag[:1, :1],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        'päth/"name"\n': torch.nn.Parameter(grid.clone()),
    }
    objects = {"step": 7, "none": None, "betas": (0.9, 0.99), "text": "é", "seen": {1, 2}}
    save(fs, root, {"tensors": tensors, "objects": objects, "list": [grid, {"x": 1}]})
    loaded = {}
    reader, planner = CheckpointReader(fs, root), _EmptyStateDictLoadPlanner()
    dcp.state_dict_loader._load_state_dict(loaded, reader, planner=planner, no_dist=True)
    torch.testing.assert_close(loaded["tensors"], tensors, rtol=0, atol=0)
    assert loaded["objects"] == objects
    assert torch.equal(loaded["list"][0], grid) and loaded["list"][1] == {"x": 1}


def test_large_tensors_go_in_place_or_through_bounded_staging(fs, root, monkeypatch):
    state = {
        "a odd": torch.randint(256, (1001,), dtype=torch.uint8),
        "b plain": torch.rand(11_000_003),
        "c transposed": torch.rand(2300, 2300).T,
        "d after": torch.rand(5),
    }
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    staged, empty = [], torch.empty

    def counting(*arguments, **options):
        staged.append((tensor := empty(*arguments, **options)).nbytes)
        return tensor

    monkeypatch.setattr(torch, "empty", counting)
    save(fs, root, state)
    with torch.inference_mode():
        loaded["d after"] = torch.zeros(5)
        load(fs, root, loaded)
    assert all(torch.equal(loaded[name], state[name]) for name in state)
    assert max(staged) <= 16 << 20
    assert sum(staged) < 2 * state["c transposed"].nbytes + (1 << 20)


def test_tied_tensors_are_stored_once_and_load_tied_or_apart(fs, root):
    weight, other = torch.rand(300, 300), torch.rand(300, 300)
    save(fs, root, {"a": weight, "b": weight.detach(), "c": other, "d": weight.T})
    assert fs.getsize(data_file(fs, root)) == 3 * weight.nbytes
    apart = load(fs, root, {name: torch.zeros(300, 300) for name in "abd"})
    assert torch.equal(apart["a"], weight) and torch.equal(apart["b"], weight)
    assert torch.equal(apart["d"], weight.T)
    tied = load(fs, root, dict.fromkeys("abc", torch.zeros(300, 300)))
    assert torch.equal(tied["a"], other)


def test_autograd_notices_a_load_in_place(fs, root):
    save(fs, root, {"weight": torch.rand(100_000)})
    weight = torch.ones(100_000, requires_grad=True)
    loss = (weight * weight).sum()
    load(fs, root, {"weight": weight})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_random_parts_of_random_tensors_load_right(fs, root, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 16 << 10)
    monkeypatch.setattr(fetching, "IN_PLACE_BYTES", 4 << 10)
    monkeypatch.setattr(fetching, "MAX_RANGES", 8)
    chance = random.Random(19)
    state, starts, expected = {}, {}, {}
    for name in map(str, range(120)):
        shape = [chance.choice([1, 2, 7]) for _ in range(chance.randrange(4))]
        shape.insert(chance.randint(0, len(shape)), chance.choice([3, 200, 1500, 5000]))
        dtype = chance.choice([torch.uint8, torch.int16, torch.float64])
        state[name] = torch.randint(256, shape).to(dtype)
        cuts = [sorted(chance.sample(range(size + 1), 2)) for size in shape]
        cuts = [chance.choice([cut, (0, size)]) for cut, size in zip(cuts, shape, strict=True)]
        starts[name] = [start for start, _ in cuts]
        expected[name] = state[name][tuple(slice(*cut) for cut in cuts)]
    save(fs, root, state)
    blank = {name: torch.zeros(part.shape, dtype=part.dtype) for name, part in expected.items()}
    torch.testing.assert_close(load(fs, root, blank, BoxPlanner(starts)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "starts", "sizes", "ranges", "elements"),
    [
        ((64, 4096), (16, 0), (8, 4096), 1, 8 * 4096),
        ((64, 4096), (0, 1024), (64, 1024), 64, 64 * 1024),
        ((50_000, 2), (10_000, 1), (20_000, 1), 1, 20_000 * 2),
    ],
    ids=["rows", "columns", "one narrow column"],
)
def test_a_part_costs_few_ranges_and_little_more_than_its_bytes(
    fs, root, shape, starts, sizes, ranges, elements
):
    save(fs, root, {"weight": torch.rand(shape)})
    asked = []

    def spy(owner, position):
        real = owner.readinto_ranges

        def counting(self, *arguments, **options):
            asked.append((len(arguments[position]), real(self, *arguments, **options)))

        patch.setattr(owner, "readinto_ranges", counting)

    with pytest.MonkeyPatch.context() as patch:
        spy(emberfs.Client, 2)
        spy(emberfs.File, 1)
        load(fs, root, {"weight": torch.zeros(sizes)}, BoxPlanner({"weight": starts}))
    assert asked == [(ranges, elements * 4)]


def test_async_save_stores_the_state_as_it_was_at_the_call(fs, root):
    weight = torch.ones(1000)
    future = dcp.async_save({"weight": weight}, storage_writer=CheckpointWriter(fs, root))
    weight.zero_()
    future.result()
    assert load(fs, root, {"weight": weight})["weight"].sum() == 1000


def test_an_existing_checkpoint_is_never_overwritten(fs, root):
    save(fs, root, {"weight": torch.ones(3)})
    before = fs.listdir(root)
    assert "already there" in failure_of(save, fs, root, {"weight": torch.zeros(3)})
    assert fs.listdir(root) == before
    assert load(fs, root, {"weight": torch.zeros(3)})["weight"].sum() == 3


def test_of_two_overlapping_saves_the_first_to_finish_stands(fs, root):
    class Overtaken(CheckpointWriter):
        def finish(self, metadata, results):
            save(fs, root, {"weight": torch.ones(3)})
            super().finish(metadata, results)

    loser = {"weight": torch.zeros(3)}
    assert "already there" in failure_of(dcp.save, loser, storage_writer=Overtaken(fs, root))
    assert load(fs, root, loser)["weight"].sum() == 3
    assert len(fs.listdir(root)) == 2


def test_a_write_that_fails_in_a_thread_fails_the_save(fs, root, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(emberfs.File, "pwrite", full)
    assert "No space" in failure_of(save, fs, root, {"weight": torch.ones(3_000_000)})
    assert fs.listdir(root) == []


def test_what_cannot_be_saved_is_named(fs, root):
    assert "'odd' is sparse" in failure_of(save, fs, root, {"odd": torch.eye(2).to_sparse()})
    assert "'odd' is on the meta" in failure_of(save, fs, root, {"odd": torch.eye(2).to("meta")})
    assert "'odd' cannot be saved" in failure_of(save, fs, root, {"odd": lambda: 0})
    with pytest.raises(ValueError, match="use_collectives"):
        save(fs, root, {"weight": torch.eye(2)}, use_collectives=False)
    assert fs.listdir(root) == []


def test_a_state_that_does_not_fit_is_named(fs, root):
    save(fs, root, {"weight": torch.ones(3), "step": 7})
    for name, value in [
        ("weight", torch.ones(4)),
        ("weight", torch.ones(3, dtype=torch.int32)),
        ("weight", 0),
        ("step", torch.ones(())),
        ("absent", torch.ones(3)),
    ]:
        assert name in failure_of(load, fs, root, {name: value})
    half = load(fs, root, {"weight": torch.zeros(3).bfloat16()}, convert_dtypes=True)
    assert half["weight"].tolist() == [1, 1, 1]


def test_missing_and_truncated_data_are_named(fs, root):
    state = {"first": torch.ones(3), "second": torch.ones(3)}
    assert "no checkpoint.json" in failure_of(load, fs, root, state)
    save(fs, root, state)
    fs.truncate(data_file(fs, root), 23)
    assert "'second' ends at byte 24" in failure_of(load, fs, root, state)
    fs.remove(data_file(fs, root))
    assert "'first' cannot be loaded" in failure_of(load, fs, root, state)
    fs.truncate(f"{root}/checkpoint.json", 50)
    assert "is damaged" in failure_of(load, fs, root, state)


def test_the_first_format_stays_readable_and_faults_in_it_are_named(fs, root):
    shard = {"starts": [0], "sizes": [2], "file": "x.data", "offset": 1, "size_bytes": 4}
    item = {"dtype": "int16", "shape": [2], "requires_grad": False, "shards": [shard]}

    def load_with(version=1, **changes):
        index = {"version": version, "byte_order": "little", "planner": None}
        text = json.dumps(index | {"items": {"weight": item | changes}}).encode()
        fs.write_files({f"{root}/checkpoint.json": text, f"{root}/x.data": b"?\1\0\0\1"})
        return load(fs, root, {"weight": torch.zeros(2, dtype=torch.int16)})

    fs.mkdir(root)
    assert load_with()["weight"].tolist() == [1, 256]
    assert "upgrade emberfs" in failure_of(load_with, version=2)
    assert "'weight' is of float5" in failure_of(load_with, dtype="float5")
    for faulty in [{"size_bytes": 2}, {"starts": [1]}, {"offset": -1}, {"file": "../x.data"}]:
        assert "entry of 'weight'" in failure_of(load_with, shards=[shard | faulty])
    assert "entry of 'weight'" in failure_of(load_with, shards=[])


def test_a_load_outlives_the_removal_of_its_checkpoint(fs, root):
    class Pruned(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            fs.rmtree(root)
            return super().resolve_tensor(item)

    save(fs, root, {"weight": torch.ones(3)})
    assert load(fs, root, {"weight": torch.zeros(3)}, Pruned())["weight"].sum() == 3
