"""The production code under simulated faults. `python -m tests.simulation` runs more seeds."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.plan import FAULTS, OPERATIONS, RESHAPES
from tests.simulation.simulator import simulate

SEEDS = 300
RARE_EVENTS = (
    "disk: block rotted",
    "disk: index entry rotted",
    "disk: unsynced block lost",
    "disk: unsynced block torn",
    "disk: write refused for lack of space",
    "kv: conflict",
    "kv: unknown result, committed",
    "kv: unknown result, not committed",
    "log: %r is lost; rebuilding its replicas",
    "log: deleted its replica of chain %d, which has moved",
    "log: took the chains from %d disks, and left out %d",
    "network: frame delayed",
    "network: frame dropped",
    "network: partition in one direction",
    "network: request duplicated",
    "probe: not_serving",
    "probe: pending",
)


@pytest.fixture(scope="module")
def outcomes():
    return [simulate(seed) for seed in range(SEEDS)]


@pytest.mark.timeout(900)
def test_every_promise_holds_under_faults(outcomes):
    broken = {outcome.seed: outcome.violations[0] for outcome in outcomes if outcome.violations}
    assert not broken, "replay one with `python -m tests.simulation --seeds N --trace`"


@pytest.mark.timeout(900)
def test_every_fault_and_operation_really_happens(outcomes):
    counts = sum((outcome.counts for outcome in outcomes), Counter())
    expected = [*RARE_EVENTS, *map("fault: {}".format, FAULTS), *map("done: {}".format, OPERATIONS)]
    expected += map("operator: {}".format, RESHAPES)
    assert [event for event in expected if not counts[event]] == []


def test_a_seed_replays_exactly():
    """In another process, with other hashes, after other seeds, and while it is traced."""
    digests = {seed: simulate(seed, trace=lambda line: None).digest for seed in (3, 2, 1, 0)}
    assert len(set(digests.values())) == len(digests)
    for hash_seed in ("1", "2"):
        output = subprocess.run(
            [sys.executable, "-m", "tests.simulation", "--seeds", "0:4", "--digests"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        ).stdout
        lines = [line.split() for line in output.splitlines() if " digest " in line]
        assert {int(words[1]): words[3] for words in lines} == digests


def test_moves_keep_to_their_rate():
    """In simulated time. One disk of four is drained, and nothing else happens."""
    calm = {"disks": 4, "replicas": 3, "quorum": 2, "capacity_blocks": 4096, "strikes": 0}
    calm |= {"reshapings": 1, "reshapes": {"drain": 1}, "lease_seconds": 2.0}

    def seconds(rate):
        outcomes = [simulate(seed, move_bytes_per_second=rate, **calm) for seed in range(5)]
        assert not any(outcome.violations for outcome in outcomes)
        return sum(outcome.virtual_seconds for outcome in outcomes)

    assert seconds(1024) > 2 * seconds(0)
