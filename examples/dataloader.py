"""Reads JSON Lines in a shuffled order, stops mid-epoch, and resumes on two ranks.

It needs a running cluster, and `pip install torch torchdata`.
"""

import json
import secrets
from itertools import islice

from torchdata.stateful_dataloader import StatefulDataLoader

import emberfs
from emberfs.workloads.data import JsonLinesDataset, ShuffleSampler

SHARDS = 4
SHARD_SAMPLES = 250


def write_shards(fs, folder):
    for shard in range(SHARDS):
        with fs.open(f"{folder}/part-{shard}.jsonl", "w") as file:
            for number in range(shard * SHARD_SAMPLES, (shard + 1) * SHARD_SAMPLES):
                print(json.dumps({"id": number, "text": f"document {number}"}), file=file)


def make_loader(dataset, rank, world_size):
    # Under torchrun, leave out rank and world_size.
    sampler = ShuffleSampler(dataset, seed=7, rank=rank, world_size=world_size)
    return StatefulDataLoader(dataset, batch_size=20, sampler=sampler, num_workers=1)


def main():
    with emberfs.connect() as fs:
        folder = f"/dataloader-example-{secrets.token_hex(4)}"
        fs.mkdir(folder)
        try:
            write_shards(fs, folder)
            dataset = JsonLinesDataset(fs, folder)

            loader = make_loader(dataset, rank=0, world_size=1)
            seen = [number for batch in islice(loader, 15) for number in batch["id"].tolist()]
            state = loader.state_dict()
            print(f"one rank read {len(seen)} of {len(dataset)} samples, beginning {seen[:5]}")

            for rank in range(2):
                loader = make_loader(dataset, rank, world_size=2)
                loader.load_state_dict(state)
                rest = [number for batch in loader for number in batch["id"].tolist()]
                print(f"rank {rank} of 2 resumed and read {len(rest)}")
                seen += rest

            assert sorted(seen) == list(range(len(dataset)))
            print("every sample was read exactly once")
        finally:
            fs.rmtree(folder)


if __name__ == "__main__":
    main()
