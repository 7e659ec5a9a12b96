import subprocess
import sys

from tests.fuzz.targets import TARGETS


def test_mutated_input_trips_no_sanitizer_and_yields_no_wrong_bytes():
    command = [sys.executable, "-m", "tests.fuzz", "--rounds", "2000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == [t.__name__ for t in TARGETS]
