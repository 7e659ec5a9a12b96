"""Trains a small language model on two ranks, kills it, and resumes it to the same losses.

The text is Python's own library. Batches come from emberfs, checkpoints go there in the background,
and rank 0 of the resumed run writes a trace of compute and I/O.

    emberfs up ~/ember --detach && python examples/train.py
"""

import argparse
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader

import emberfs
from emberfs.workloads.checkpoint import CheckpointManager
from emberfs.workloads.data import ShuffleSampler, TokenDataset

RANKS, BATCH, CONTEXT = 2, 32, 16
STEPS, SAVE_EVERY, KILL_AFTER = 60, 10, 35


def new_model() -> nn.Module:
    """Predicts a byte from those before it."""
    torch.manual_seed(0)
    layers = nn.Embedding(256, 16), nn.Flatten(), nn.Linear(CONTEXT * 16, 256), nn.GELU()
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(256, 256))


def train(fs, corpus, checkpoints, report):
    model = nn.parallel.DistributedDataParallel(new_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = TokenDataset(fs, corpus, CONTEXT + 1, dtype="uint8", astype="int64")
    sampler = ShuffleSampler(dataset, seed=1)
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=1, collate_fn=torch.from_numpy)

    def state(consumed=None):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "sampler": sampler.state_dict(consumed)}

    with CheckpointManager(fs, checkpoints, keep=2) as manager:
        restored = state()
        done = manager.load(restored) or 0
        if done:
            weights, moments = restored["model"], restored["optimizer"]
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            sampler.load_state_dict(restored["sampler"])
        else:
            optimizer.state.clear()  # get_state_dict filled it by taking an empty step.

        for step, tokens in zip(range(done + 1, STEPS + 1), loader, strict=False):
            torch.manual_seed(step * RANKS + dist.get_rank())  # For dropout.
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, -1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                # The loader reads ahead, so the sampler is told how much was really used.
                manager.async_save(step, state(consumed=(step - done) * BATCH))
            report(step, loss.item())


def rank_main(rank, meeting, fs, corpus, checkpoints, pipe, trace_path):
    def report(step, loss):
        pipe.send((step, loss))
        pipe.recv()  # Only so that the kill comes at a known step.

    os.setpgid(0, 0)  # The kill takes its DataLoader worker too.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=RANKS)
    if trace_path and rank == 0:
        with emberfs.trace() as trace, torch.profiler.profile() as profile:
            train(fs, corpus, checkpoints, report)
        trace.save(trace_path, profile=profile)
    else:
        train(fs, corpus, checkpoints, report)
    dist.destroy_process_group()


def run(fs, corpus, checkpoints, *, kill_after=None, trace_path=None):
    """Returns each rank's loss, by step."""
    context, losses, pipes, ranks = multiprocessing.get_context("fork"), {}, [], []
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = rank, meeting, fs, corpus, checkpoints, theirs, trace_path
            ranks.append(context.Process(target=rank_main, args=arguments))
            ranks[-1].start()
            stack.callback(kill, ranks[-1])
            theirs.close()
            pipes.append(ours)
        while STEPS not in losses:
            steps, values = zip(*(pipe.recv() for pipe in pipes), strict=True)
            losses[steps[0]] = values
            if steps[0] == kill_after:
                return losses
            for pipe in pipes:
                pipe.send(None)
        for process in ranks:
            process.join()
            if process.exitcode:
                sys.exit(f"a rank ended with status {process.exitcode}")
    return losses


def kill(process):
    if process.is_alive():
        os.killpg(process.pid, 9)
    process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trace", default="train-trace.json", help="the local file to write")
    parser.add_argument("--path", default="/", help="the cluster's directory to work in")
    flags = parser.parse_args()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with emberfs.connect() as fs, ExitStack() as stack:
        top = f"{flags.path}/train-{uuid.uuid4().hex[:8]}"
        fs.makedirs(corpus := f"{top}/corpus")
        stack.callback(fs.rmtree, top)
        fs.write_files({f"{corpus}/{path.stem}.bin": path.read_bytes() for path in sources})

        unbroken = run(fs, corpus, f"{top}/unbroken")
        print(f"Unbroken: the loss went from {unbroken[1][0]:.4f} to {unbroken[STEPS][0]:.4f}.")
        before = run(fs, corpus, f"{top}/broken", kill_after=KILL_AFTER)
        print(f"Killed both ranks after step {max(before)}.")
        after = run(fs, corpus, f"{top}/broken", trace_path=flags.trace)
        print(f"Resumed at step {min(after)}, and ended with a loss of {after[STEPS][0]:.4f}.")

    for step, losses in [*before.items(), *after.items()]:
        if losses != unbroken[step]:
            sys.exit(f"step {step} has the losses {losses}, but unbroken it had {unbroken[step]}")
    print(f"Every loss on both ranks is the same. Open {flags.trace} in Perfetto.")


if __name__ == "__main__":
    main()
