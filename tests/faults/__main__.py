"""Runs a real cluster under faults, and checks all that its clients saw. Needs root."""

import argparse
import secrets
import shutil
import signal
import sys
import tempfile

from tests.faults import network
from tests.faults.altered import BUGS
from tests.faults.nemesis import KINDS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="of faults; default: 1")
    parser.add_argument("--seed", type=int, help="picks the faults; timing still varies")
    parser.add_argument("--faults", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lease-seconds", type=float, default=5, help="faults scale with it")
    parser.add_argument("--plant", choices=BUGS, help="a bug for the run to catch")
    parser.add_argument("--verbose", action="store_true", help="print each fault")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        from tests.faults.trial import Trial

        return 0 if Trial(options).run() else 1
    if reason := network.why_not():
        return f"error: {reason}"

    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    print(f"seed {seed}", flush=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    directory = tempfile.mkdtemp(prefix="emberfs-faults-")
    command = [sys.executable, "-m", "tests.faults", *sys.argv[1:], f"--seed={seed}"]
    try:
        status = network.run_enclosed([*command, f"--inside={directory}"])
    except KeyboardInterrupt:
        shutil.rmtree(directory)
        return 130
    if status and not options.plant:
        print(f"The logs, histories and disks are in {directory}")
    else:
        shutil.rmtree(directory)
    return status


sys.exit(main())
