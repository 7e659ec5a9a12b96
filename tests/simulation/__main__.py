"""python -m tests.simulation --seeds 0:1000 --jobs 2"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import ExitStack

from tests.simulation.simulator import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=_seeds, required=True, help="N, or A:B for A to B - 1")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--digests", action="store_true", help="print each seed's digest")
    options = parser.parse_args()

    totals, seeds_with, failed = Counter(), Counter(), []
    cpu_seconds = virtual_seconds = 0.0
    with ExitStack() as stack:
        run = map
        if options.jobs > 1 and not options.trace:
            run = stack.enter_context(multiprocessing.Pool(options.jobs)).imap
        for outcome, seconds in run(_timed, [(seed, options.trace) for seed in options.seeds]):
            cpu_seconds += seconds
            virtual_seconds += outcome.virtual_seconds
            totals.update(outcome.counts)
            seeds_with.update(outcome.counts.keys())
            if options.digests:
                print(f"seed {outcome.seed} digest {outcome.digest}")
            if outcome.violations:
                failed.append(outcome.seed)
                shown = outcome.violations if len(options.seeds) == 1 else _first_line(outcome)
                print(f"seed {outcome.seed} FAILED:", "\n".join(shown), flush=True)

    print(f"{'times':>9} {'seeds':>6}")
    for what, count in sorted(totals.items()):
        print(f"{count:9} {seeds_with[what]:6}  {what}")
    count = len(options.seeds)
    print(
        f"{count - len(failed)} of {count} seeds passed; each took {cpu_seconds / count:.3f} CPU "
        f"seconds for {virtual_seconds / count:.1f} simulated seconds"
    )
    if failed:
        print("failed:", *failed, f"\nreplay with: {parser.prog} --seeds {failed[0]} --trace")
    return bool(failed)


def _seeds(text):
    first, colon, end = text.partition(":")
    if not first.isdecimal() or (colon and not (end.isdecimal() and int(first) < int(end))):
        raise argparse.ArgumentTypeError(f"{text!r} names no seeds; write 7, or 0:100")
    return range(int(first), int(end) if colon else int(first) + 1)


def _timed(job):
    seed, trace = job
    started = time.process_time()
    return simulate(seed, trace=print if trace else None), time.process_time() - started


def _first_line(outcome):
    return outcome.violations[0].splitlines()[:1]


if __name__ == "__main__":
    sys.exit(main())
