"""What the seeded testers share: doing a thing twice, and the command line for long runs."""

import argparse
import errno
import random
import re
import tempfile
import time
from collections import deque
from pathlib import Path

from tests.support.cluster import LocalCluster
from tests.support.mount import Mount

SHOWN_STEPS = 40


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def _brief(word):
    return re.sub(r"(.)\1{9,}", lambda run: f"{run[1]}{{{len(run[0])}}}", str(word))[:200]


def _difference(ours, local):
    if isinstance(ours, bytes) and isinstance(local, bytes):
        pairs = enumerate(zip(ours, local, strict=False))
        at = next((index for index, (x, y) in pairs if x != y), min(len(ours), len(local)))
        return (
            f"{len(ours)} bytes against {len(local)}; from byte {at} on,"
            f" {ours[at : at + 8].hex()} against {local[at : at + 8].hex()}"
        )
    if isinstance(ours, dict) and isinstance(local, dict):
        keys = sorted(key for key in ours | local if ours.get(key) != local.get(key))
        ours, local = ({key: side.get(key) for key in keys} for side in (ours, local))
    return f"{ours!r:.2000} against {local!r:.2000}"


class Tester:
    """Makes each call on one of two mounts and in a local directory. Subclasses choose the calls.

    A subclass has `weights` for its methods that are operations, and `finish` and `close`.
    """

    def __init__(self, cluster, mounts, local, seed):
        """`mounts` are one empty directory just below the cluster's root, on each mount."""
        self.cluster, self.mounts, self.local = cluster, mounts, local
        self.chance = random.Random(seed)
        self._seed = seed
        self._done = 0
        self._steps = deque(maxlen=SHOWN_STEPS)

    def run(self, operations, report_every=None):
        names, weights = zip(*self.weights.items(), strict=True)
        try:
            for self._done in range(1, operations + 1):
                getattr(self, self.chance.choices(names, weights)[0])()
                if report_every and not self._done % report_every:
                    print(f"{self._done:,} operations", flush=True)
            self.finish()
        finally:
            self.close()

    def note(self, *step):
        self._steps.append((self._done, *step))

    def compare(self, ours, local):
        if ours != local:
            steps = "\n".join(" ".join(map(_brief, step)) for step in self._steps)
            raise AssertionError(
                f"seed {self._seed}: the mount differs from the local directory:"
                f" {_difference(ours, local)}. The last steps:\n{steps}"
            )


def main(tester, module):
    parser = argparse.ArgumentParser(prog=f"python -m {module.name}", description=tester.__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    flags = parser.parse_args()
    print(f"Seed {flags.seed}", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="emberfs-seeded-") as scratch,
        LocalCluster(Path(scratch, "cluster")) as cluster,
        Mount(cluster, Path(scratch, "a")) as a,
        Mount(cluster, Path(scratch, "b")) as b,
    ):
        mounts, local = (a.path / "test", b.path / "test"), Path(scratch, "local")
        mounts[0].mkdir()
        local.mkdir()
        started = time.monotonic()
        tester(cluster, mounts, local, flags.seed).run(flags.operations, report_every=5000)
        print(
            f"No difference in {flags.operations:,} operations, {time.monotonic() - started:.0f} s"
        )
