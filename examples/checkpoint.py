"""Trains a small model, and goes on from its latest checkpoint each time it is run.

python examples/checkpoint.py /runs/example --steps 50
"""

import argparse

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import emberfs
from emberfs.workloads.checkpoint import CheckpointManager

SAVE_EVERY_STEPS = 10


class Training:
    """Anything with these two methods can go into a checkpoint."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(16, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)

    def state_dict(self):
        # Unlike optimizer.state_dict(), this has room for the moments before the first step.
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def step(self, number):
        inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(number))
        loss = (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the cluster's directory for the checkpoints")
    parser.add_argument("--steps", type=int, default=50, help="the step at which to stop")
    arguments = parser.parse_args()

    training = Training()
    with emberfs.connect() as fs, CheckpointManager(fs, arguments.path, keep=2) as manager:
        done = manager.load({"training": training}) or 0
        print(f"starting after step {done}")
        for step in range(done + 1, arguments.steps + 1):
            loss = training.step(step)
            if step % SAVE_EVERY_STEPS == 0 or step == arguments.steps:
                manager.async_save(step, {"training": training})
                print(f"step {step}: loss {loss:.6f}")
        print(f"kept steps {manager.steps()}")


if __name__ == "__main__":
    main()
