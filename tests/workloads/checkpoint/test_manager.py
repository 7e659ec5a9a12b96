"""CheckpointManager in one process."""

import asyncio
import errno
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import emberfs
from emberfs.chains.chunks import Chunks
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.workloads.checkpoint import CheckpointError, CheckpointManager, CheckpointWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MARKER = ".emberfs-checkpoint"
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import emberfs
from emberfs.workloads.checkpoint import CheckpointManager
fs = emberfs.connect()
manager = CheckpointManager(fs, sys.argv[1])
with manager.saving(3) as directory:
    fs.write_files({f"{directory}/note": b"three"})
print(manager.latest())
manager.save(4, {})
"""
NEVER_WAITS = """
import sys, threading, torch, emberfs
from emberfs.workloads.checkpoint import CheckpointManager, CheckpointWriter
CheckpointWriter.prepare_local_plan = lambda _, plan: threading.main_thread().join() or plan
CheckpointManager(emberfs.connect(), sys.argv[1]).async_save(1, {"weight": torch.ones(3)})
"""


def put(manager, fs, step, note=b"x"):
    with manager.saving(step) as directory:
        fs.write_files({f"{directory}/note": note})


def note_of(manager, fs, step=None):
    return fs.read_files([f"{manager.directory(step)}/note"])[0]


def attempts(fs, root):
    return set(fs.listdir(f"{root}/.emberfs-attempts")) - {"lock"}


def python(cluster, *arguments):
    command = [sys.executable, "-c", *arguments]
    return subprocess.run(command, env=cluster.env, capture_output=True, text=True)


def trainer():
    model = torch.nn.Linear(4, 2)
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer):
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_new_directory_has_no_checkpoint_and_asking_creates_nothing(fs, root):
    manager = CheckpointManager(fs, root)
    assert (manager.latest(), manager.steps(), manager.load({"x": 1})) == (None, [], None)
    assert manager.clear_abandoned() == 0
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        manager.directory()
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 0"):
        manager.load({"x": 1}, 0)
    assert not fs.exists(root)


def test_training_goes_on_exactly_and_a_new_optimizer_is_not_left_empty(fs, root):
    model, optimizer = trainer()
    train(model, optimizer)
    manager = CheckpointManager(fs, root)
    manager.save(0, {"model": model, "optimizer": get_state_dict(model, optimizer)[1]})

    resumed, its_optimizer = trainer()
    naive = {"state": {}, "param_groups": get_state_dict(*trainer())[1]["param_groups"]}
    with pytest.raises(CheckpointError, match=r"no place for the saved 'optimizer\.state\."):
        manager.load({"optimizer": naive})
    assert manager.load({"optimizer": naive, "absent": 1}, strict=False) == 0
    assert manager.load({"model": resumed}) == 0
    weights, moments = get_state_dict(resumed, its_optimizer)
    manager.load({"optimizer": moments})
    set_state_dict(resumed, its_optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(model, optimizer)
    train(resumed, its_optimizer)
    assert torch.equal(resumed.weight, model.weight)


def test_async_save_returns_early_with_a_copy_of_the_state(fs, root, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(CheckpointWriter, "prepare_local_plan", lambda _, plan: go.wait() and plan)
    state = {"weight": torch.tensor([1j]).conj(), "losses": [1.0]}
    with CheckpointManager(fs, root) as manager:
        future = manager.async_save(1, state)
        state["weight"].zero_()
        state["losses"].append(2.0)
        unpublished = CheckpointManager(fs, root).latest() is None
        go.set()
        assert unpublished and manager.load(state) == 1
    assert future.result() == f"{root}/step-00000001"
    assert (state["weight"].tolist(), state["losses"]) == ([-1j], [1.0])


def test_a_background_failure_is_logged_and_raised_by_the_next_call(fs, root, caplog):
    manager = CheckpointManager(fs, root)
    assert manager.async_save(1, {"odd": lambda: 0}).exception()
    assert "background save of step 1 failed: 'odd'" in caplog.text
    with pytest.raises(CheckpointError, match="'odd' cannot be saved"):
        manager.async_save(2, {"epoch": 2})
    manager.save(3, {"epoch": 3})
    assert manager.steps() == [3]


def test_a_program_that_ends_without_waiting_still_publishes(cluster, fs, root):
    done = python(cluster, NEVER_WAITS, root)
    assert CheckpointManager(fs, root).latest() == 1, done.stderr


def test_it_works_without_torch_and_says_what_needs_it(cluster, root):
    done = python(cluster, WITHOUT_TORCH, root)
    assert done.stdout == "3\n"
    assert done.stderr.endswith("save needs PyTorch; run `pip install torch`\n")


def test_torch_save_and_safetensors_work(fs, root):
    tensors = {"weight": torch.rand(400, 400).bfloat16()}
    manager = CheckpointManager(fs, root)
    with manager.saving(1) as directory:
        with fs.open(f"{directory}/model.pt", "wb") as file:
            torch.save(tensors, file)
        fs.write_files({f"{directory}/model.safetensors": safetensors.torch.save(tensors)})
    with fs.open(f"{manager.directory()}/model.pt", "rb") as file:
        assert torch.equal(torch.load(file)["weight"], tensors["weight"])
    (data,) = fs.read_files([f"{manager.directory()}/model.safetensors"])
    assert torch.equal(safetensors.torch.load(data)["weight"], tensors["weight"])


def test_a_failed_or_empty_save_publishes_and_prunes_nothing(fs, root):
    manager = CheckpointManager(fs, root, keep=1)
    put(manager, fs, 1, b"first")
    for step in (1, 2):
        with pytest.raises(KeyboardInterrupt), manager.saving(step) as directory:
            fs.write_files({f"{directory}/note": b"half"})
            raise KeyboardInterrupt
        with pytest.raises(CheckpointError, match="is empty"), manager.saving(step):
            pass
        with pytest.raises(ValueError, match="is empty"):
            manager.save(step, {})
    assert (manager.steps(), note_of(manager, fs), attempts(fs, root)) == ([1], b"first", set())


def test_the_old_one_stays_if_publishing_fails_and_the_new_one_if_pruning_does(
    fs, root, monkeypatch, caplog
):
    manager, rename = CheckpointManager(fs, root, keep=1), fs.rename
    put(manager, fs, 1)

    def failing(source, target, **options):
        if f"{root}/step-0000000{unlucky}" in (source, target):
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target, **options)

    monkeypatch.setattr(fs, "rename", failing)
    unlucky = 2
    with pytest.raises(OSError, match="Input/output"):
        put(manager, fs, 2)
    assert manager.steps() == [1]
    unlucky = 1
    put(manager, fs, 2)
    assert manager.steps() == [1, 2] and "could not remove" in caplog.text


def test_a_publication_that_takes_effect_late_shows_no_half_removed_checkpoint(
    fs, root, monkeypatch
):
    manager, rename, rmtree, late = CheckpointManager(fs, root), fs.rename, fs.rmtree, []

    def timing_out(source, target, **options):
        if target.startswith(f"{root}/step-"):
            late.extend([source, target])
            raise TimeoutError
        rename(source, target, **options)

    def overtaken(path):
        fs.remove(f"{path}/note")
        with suppress(FileNotFoundError):
            rename(*late)
        rmtree(path)

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(fs, "rename", timing_out)
        patch.setattr(fs, "rmtree", overtaken)
        put(manager, fs, 1)
    assert (manager.steps(), attempts(fs, root)) == ([], set())


def test_a_job_that_went_back_keeps_its_new_checkpoints_and_those_ahead(fs, root):
    manager = CheckpointManager(fs, root, keep=2)
    for step in (100, 200, 300):
        put(manager, fs, step)
    assert manager.steps() == [200, 300]
    for step in (10, 20, 30):
        put(manager, fs, step)
    assert (manager.steps(), manager.latest()) == ([200, 300, 20, 30], 30)
    put(manager, fs, 300, b"again")
    assert (manager.steps(), note_of(manager, fs, 300)) == ([30, 300], b"again")
    assert len(fs.listdir(root)) == 3


def test_without_keep_a_step_saved_twice_loses_nothing(fs, root):
    manager = CheckpointManager(fs, root)
    put(manager, fs, 1, b"old")
    put(manager, fs, 1, b"new")
    assert (manager.steps(), note_of(manager, fs)) == ([1], b"new")
    assert fs.read_files([f"{root}/step-00000001/note"]) == [b"old"]


def test_it_removes_nothing_that_it_did_not_create(fs, root):
    manager = CheckpointManager(fs, root, keep=1)
    put(manager, fs, 1)
    fs.rename(manager.directory(), f"{root}/best")
    foreign = ["step-00000001", "step-00000002", "step-00000003", ".emberfs-attempts/notes"]
    for name in foreign:
        fs.mkdir(f"{root}/{name}")
    (marker,) = fs.read_files([f"{root}/best/{MARKER}"])
    fs.write_files({f"{root}/{name}/{MARKER}": marker for name in foreign[:2]})
    for step in (3, 4):
        put(manager, fs, step)
    assert all(fs.isdir(f"{root}/{name}") for name in ["best", *foreign])
    assert manager.steps() == [1, 4]


def test_a_live_writers_attempt_is_left_alone(cluster, fs, root):
    manager = CheckpointManager(fs, root)
    with cluster.connect() as other, manager.saving(1) as directory:
        fs.write_files({f"{directory}/note": b"slow"})
        assert CheckpointManager(other, root).clear_abandoned() == 0
        put(CheckpointManager(other, root), other, 2)
        assert manager.steps() == [2]
    assert note_of(manager, fs) == b"slow"


def test_racing_writers_all_succeed_and_a_reader_always_finds_one(fs, root):
    put(reader := CheckpointManager(fs, root), fs, 1)

    def write():
        for _ in range(5):
            put(CheckpointManager(fs, root, keep=1), fs, 1)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write) for _ in range(3)]
        while not all(writer.done() for writer in writers):
            assert reader.latest() == 1
    assert [writer.result() for writer in writers] == [None] * 3
    assert len(fs.listdir(root)) == 2


def test_a_checkpoint_pruned_during_the_search_gives_way_to_its_successor(
    cluster, fs, root, monkeypatch
):
    with cluster.connect() as other:
        put(writer := CheckpointManager(other, root, keep=1), other, 1)

        def overtaken(paths):
            monkeypatch.undo()
            put(writer, other, 2)
            return fs.read_files(paths)

        monkeypatch.setattr(fs, "read_files", overtaken)
        assert CheckpointManager(fs, root).latest() == 2


def test_a_damaged_or_later_marker_is_not_passed_over(fs, root):
    manager = CheckpointManager(fs, root)
    put(manager, fs, 1)
    marker = f"{manager.directory()}/{MARKER}"
    for content, message in [("", "is damaged"), (json.dumps({"version": 2}), "upgrade emberfs")]:
        fs.write_files({marker: content.encode()})
        with pytest.raises(CheckpointError, match=message):
            manager.latest()


def test_bad_arguments_are_refused_before_anything_is_made(fs, root):
    manager = CheckpointManager(fs, root)
    for call, remedy in [
        (lambda: CheckpointManager(fs, root, keep=0), "1 or more"),
        (lambda: CheckpointManager(root, fs), "emberfs.connect"),
        (lambda: CheckpointManager(fs, f"ember://{root}"), "not a path in the cluster"),
        (lambda: manager.save(-1, {"x": 1}), "out of range"),
        (lambda: manager.save({"x": 1}, 1), "give an integer"),
        (lambda: manager.async_save(1, torch.nn.Linear(1, 1)), "give a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            call()
    assert not fs.exists(root)


def test_it_works_with_a_users_token(cluster, fs, root):
    fs.mkdir(root)
    fs.chown(root, 1077, 1077)
    token = cluster.run("token", "create", "trainer", "--uid", 1077).stdout.strip()
    with emberfs.connect(cluster.url, token=token) as user:
        manager = CheckpointManager(user, root, keep=1)
        for step in (1, 2):
            manager.async_save(step, {"weight": torch.full((3,), step)})
        manager.load(state := {"weight": torch.full((3,), 0)})
        assert (manager.steps(), state["weight"].tolist()) == ([2], [2, 2, 2])


def test_a_file_that_is_left_open_publishes_and_prunes_nothing(fs, root):
    manager = CheckpointManager(fs, root, keep=1)
    put(manager, fs, 1, b"good")
    with pytest.raises(CheckpointError, match="'note' is still open"), manager.saving(2) as folder:
        forgotten = fs.open(f"{folder}/note", "w")
        forgotten.write("still in a buffer")
    assert (manager.steps(), note_of(manager, fs)) == ([1], b"good")
    forgotten.close()
    assert fs.unsaved_files() == []


def test_a_file_whose_close_failed_unheard_publishes_nothing(fs, root, monkeypatch):
    def full(*_):
        refused = asyncio.get_running_loop().create_future()
        refused.set_exception(RpcError(Code.NO_SPACE, "a storage disk is full"))
        return refused

    manager = CheckpointManager(fs, root, keep=1)
    put(manager, fs, 1, b"good")
    with (
        pytest.raises(CheckpointError, match="could not be written"),
        manager.saving(2) as folder,
        monkeypatch.context() as patch,
    ):
        patch.setattr(Chunks, "write", full)
        fs.open(f"{folder}/note", "wb").write(b"closed by the collector")
    assert (manager.steps(), note_of(manager, fs)) == ([1], b"good")
    put(manager, fs, 2)
    assert manager.steps() == [2]
