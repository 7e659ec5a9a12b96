"""Short runs of `python -m tests.faults`. They mostly wait, so they run side by side."""

import os
import subprocess
import sys

import pytest

from tests.faults.network import why_not
from tests.faults.services import ROOT

RUNS = {
    "sound": "--minutes 0.1",
    # It ends at its first violation.
    "planted": "--minutes 2 --faults strand --plant no-resync",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    if reason := why_not():
        pytest.skip(f"optional: {reason}" if os.geteuid() else reason)
    started = {}
    for name, flags in RUNS.items():
        directory = tmp_path_factory.mktemp(name)
        command = [sys.executable, "-m", "tests.faults", "--seed=1", "--lease-seconds=1.5"]
        process = subprocess.Popen(
            [*command, *flags.split()],
            cwd=ROOT,
            env={**os.environ, "TMPDIR": str(directory)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started[name] = process, directory
    yield started
    for process, _ in started.values():
        process.terminate()
        process.communicate()


def test_every_promise_holds_under_each_kind_of_fault(runs):
    process, directory = runs["sound"]
    output = process.stdout.read()
    assert process.wait() == 0 and output.endswith("passed\n"), output
    assert not list(directory.iterdir())


def test_a_replica_that_skips_its_resync_is_caught(runs):
    process, _ = runs["planted"]
    output = process.stdout.read()
    assert process.wait() == 1 and "\nround /" in output, output
