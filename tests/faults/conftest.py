import os
import subprocess
import sys

import pytest

from tests.faults.network import why_not
from tests.faults.services import ROOT

TRIALS = {
    "sound": "--minutes 0.1",
    # It ends at its first violation.
    "planted": "--minutes 2 --faults strand --plant no-resync",
}


@pytest.fixture(scope="session")
def started_trials(tmp_path_factory):
    """By name, a process and its directory; none where namespaces cannot be made."""
    started = {}
    for name, flags in {} if why_not() else TRIALS.items():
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
        process.wait()
        process.stdout.close()


@pytest.fixture(autouse=True)
def _start_trials_early(request):
    """They mostly wait, and so do the other tests here."""
    if any("trials" in getattr(item, "fixturenames", ()) for item in request.session.items):
        request.getfixturevalue("started_trials")


@pytest.fixture
def trials(started_trials):
    if not started_trials:
        pytest.skip(f"optional: {why_not()}" if os.geteuid() else why_not())
    return started_trials
