"""Programs for real gloo ranks, run as `python ranks.py NAME RANKS ROOT RENDEZVOUS`."""

import errno
import logging
import multiprocessing
import os
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import emberfs
from emberfs.workloads.checkpoint import CheckpointError, CheckpointManager, CheckpointWriter

SHAPES = {"rows": (301, 2000), "columns": (67, 3001), "cube": (5, 7, 3), "thin": (1, 4)}


def whole(name):
    generator = torch.Generator().manual_seed(len(name) + sum(SHAPES[name]))
    return torch.rand(SHAPES[name], generator=generator).bfloat16()


def sharded(placements, make):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(make(name), mesh, [placement], src_data_rank=None)
        for name, placement in zip(SHAPES, placements, strict=True)
    }


def optimizer_of(model):
    """Its first step leaves the weights as they are, and the gradients as the moments."""
    return torch.optim.SGD(model.values(), lr=0.0, momentum=0.9)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def save_and_die(fs, root):
    model = sharded([Shard(0), Shard(1), Shard(2), Shard(0)], whole)
    manager = CheckpointManager(fs, root)
    optimizer = optimizer_of(model)
    for weight in model.values():
        weight.grad = weight.clone()
    optimizer.step()
    future = manager.async_save(1, {"model": model, "optimizer": optimizer, "epoch": 4})
    for tensor in model.values():
        tensor.to_local().zero_()
    for _ in range(20):  # Training's own collectives go on meanwhile.
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
    future.result()
    die()


def load_resharded(fs, root):
    for placements in ([Shard(0)] * 4, [Shard(1), Replicate(), Shard(1), Shard(1)]):
        state = {"model": sharded(placements, lambda name: whole(name) * 0), "epoch": 0}
        state["optimizer"] = optimizer = optimizer_of(state["model"])
        with CheckpointManager(fs, root) as manager:
            assert manager.load(state) == 1
        expected = sharded(placements, whole)
        assert state["epoch"] == 4
        for name, tensor in state["model"].items():
            assert torch.equal(tensor.to_local(), expected[name].to_local()), name
            moment = optimizer.state[tensor]["momentum_buffer"]
            assert torch.equal(moment.to_local(), expected[name].to_local()), name


def die_before_the_index(fs, root):
    state = {"model": sharded([Shard(0)] * 4, whole)}
    manager = CheckpointManager(fs, root, keep=1)
    manager.save(1, state)
    CheckpointWriter.finish = lambda *_, **__: die()
    with pytest.raises(CheckpointError, match="a rank has died"):
        manager.save(2, state)


def fail_on_one_rank(fs, root):
    rank, state = dist.get_rank(), {"model": sharded([Shard(0)] * 4, whole)}
    manager = CheckpointManager(fs, root, keep=1)
    alike = {"empty": torch.ones(0), "one": torch.tensor(1), "half": whole("rows"), "none": None}
    unlike = {"rng": torch.Generator().manual_seed(rank).get_state(), "seen": rank}
    with mock.patch.object(logging.getLogger("emberfs.checkpoint"), "warning") as warning:
        manager.save(1, state | alike | unlike | {f"own{rank}": rank})
    assert rank or warning.call_args.args[1:] == (2, "'rng', 'seen'")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Unwilling:
        def state_dict(self):
            return full() if rank == guilty else {"x": 1}

        def load_state_dict(self, _):
            pass

    def all_raise():
        if rank == guilty:
            return pytest.raises(OSError, match="No space")
        return pytest.raises(CheckpointError, match=f"^rank {guilty} failed: OSError.*No space")

    for guilty in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            if rank == guilty:
                patch.setattr(emberfs.File, "write", full)
            with all_raise():
                manager.save(2, state)
            manager.async_save(2, state)
            with all_raise():
                manager.wait()
        for save in (manager.save, manager.async_save):
            with all_raise():
                save(2, {"unwilling": Unwilling()})
        with all_raise(), manager.saving(2) as directory:
            fs.write_files({f"{directory}/{rank}": b"x"})
            Unwilling().state_dict()
    with pytest.raises(ValueError, match=r"steps \[2, 3\]"):
        manager.save(2 + rank, state)
    with pytest.raises(ValueError, match=r"steps \[None, 1\]"):
        manager.load(state, rank or None)
    with pytest.raises(dcp.CheckpointException, match="some shards of"):
        dcp.save(state, storage_writer=CheckpointWriter(fs, f"{root}/half{rank}"), no_dist=True)
    assert manager.steps() == [1]
    assert fs.listdir(f"{root}/.emberfs-attempts") == ["lock"]

    # A save by another process falls between the two ranks' questions.
    if rank == 1:
        dist.barrier()
        with CheckpointManager(fs, root, distributed=False).saving(5) as directory:
            fs.write_files({f"{directory}/x": b"x"})
    else:
        published = manager._store.published
        manager._store.published = lambda: [published(), dist.barrier()][0]
    assert manager.latest() == 1


def save_in_a_process(fs, root):
    state = {"model": sharded([Shard(0)] * 4, whole)}
    writer, kind = CheckpointWriter(fs, root), AsyncCheckpointerType.PROCESS
    dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result()


def run_rank(name, count, root, rendezvous, rank):
    signal.alarm(120)  # So that a rank that hangs does not outlive its test.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=count)
    globals()[name](emberfs.connect(), root)


if __name__ == "__main__":
    # Forked, so that all ranks share one import of torch.
    name, count, root, rendezvous = sys.argv[1:]
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=run_rank, args=(name, int(count), root, rendezvous, rank))
        for rank in range(int(count))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print([process.exitcode for process in ranks])
