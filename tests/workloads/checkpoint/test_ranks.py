"""Several gloo ranks on loopback, on a cluster whose sessions end soon after their clients."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from emberfs.workloads.checkpoint import CheckpointManager, CheckpointReader
from tests.support.cluster import LocalCluster, wait_until
from tests.workloads.checkpoint import ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KILLED = -signal.SIGKILL
PAUSED_WRITER = """
import sys, emberfs
from emberfs.workloads.checkpoint import CheckpointManager
fs = emberfs.connect()
with CheckpointManager(fs, sys.argv[1], keep=1).saving(2) as directory:
    fs.write_files({f"{directory}/first": b"x"})
    print(flush=True)
    input()
    fs.makedirs(directory, exist_ok=True)
    fs.write_files({f"{directory}/second": b"x"})
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = LocalCluster(tmp_path_factory.mktemp("hasty") / "c", "--storage", 1, "--replicas", 1)
    cluster.env["EMBERFS_SESSION_SECONDS"] = "3"
    with cluster:
        yield cluster


@pytest.fixture
def run(cluster, root, tmp_path):
    def run(program, *exit_codes):
        arguments = [program.__name__, str(len(exit_codes)), root, tmp_path / uuid.uuid4().hex]
        done = subprocess.run(
            [sys.executable, Path(ranks.__file__), *arguments],
            env=cluster.env | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert json.loads(done.stdout.splitlines()[-1]) == list(exit_codes), done.stderr

    return run


def blank_state():
    return {"model": {name: ranks.whole(name) * 0 for name in ranks.SHAPES}}


def is_whole(state):
    return all(torch.equal(tensor, ranks.whole(name)) for name, tensor in state["model"].items())


def test_saved_by_two_ranks_that_then_die_it_loads_on_three(cluster, run):
    run(ranks.save_and_die, KILLED, KILLED)
    for service in cluster.services("storage") + cluster.services("meta"):
        os.kill(service["pid"], signal.SIGKILL)
    run(ranks.load_resharded, 0, 0, 0)


def test_after_a_kill_between_shards_and_index_the_previous_one_is_latest(fs, root, run):
    run(ranks.die_before_the_index, KILLED, 0)
    attempts = f"{root}/.emberfs-attempts"
    (attempt,) = set(fs.listdir(attempts)) - {"lock"}
    names = fs.listdir(f"{attempts}/{attempt}")
    assert [name[:6] for name in names] == [".ember", "rank-0", "rank-1"]
    manager, state = CheckpointManager(fs, root), blank_state()
    assert manager.latest() == manager.load(state) == 1
    assert is_whole(state)
    wait_until(manager.clear_abandoned, "the dead rank's attempt is cleared")
    assert fs.listdir(attempts) == ["lock"]


def test_a_failure_on_either_rank_is_raised_on_both_and_publishes_nothing(run):
    run(ranks.fail_on_one_rank, 0, 0)


def test_async_save_works_from_a_process(fs, root, run):
    run(ranks.save_in_a_process, 0)
    dcp.load(state := blank_state(), storage_reader=CheckpointReader(fs, root))
    assert is_whole(state)


def test_a_writer_that_was_taken_for_dead_cannot_publish_the_rest(cluster, fs, root):
    manager = CheckpointManager(fs, root)
    manager.save(1, {"epoch": 1})
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", PAUSED_WRITER, root]
    with subprocess.Popen(command, env=cluster.env, text=True, **pipes) as writer:
        writer.stdout.readline()
        writer.send_signal(signal.SIGSTOP)
        try:
            wait_until(manager.clear_abandoned, "the paused writer's attempt is cleared")
        finally:
            writer.send_signal(signal.SIGCONT)
        writer.communicate("\n")
    assert writer.returncode == 1
    assert manager.steps() == [1]
