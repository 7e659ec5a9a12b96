"""Stores a cluster as the installed emberfs writes it: `python -m tests.formats.make DIR FILE`."""

import subprocess
import sys
from pathlib import Path

from tests.formats import contents
from tests.support.cluster import LocalCluster

directory, archive = map(Path, sys.argv[1:])
with LocalCluster(directory, "--storage", 2, "--replicas", 2, "--capacity", "256MiB") as cluster:
    with cluster.connect() as fs:
        contents.write(fs)
    created = cluster.run("token", "create", "someone", "--uid", contents.USER)
    (directory / "user-token").write_text(created.stdout)
# Without `origin` it keeps its token wherever it is unpacked.
left_out = [f"--exclude={name}" for name in ("logs", "origin", "*lock", "lock.mdb")]
options = ["--sparse", "--owner=0", "--group=0", "--numeric-owner", *left_out]
subprocess.run(["tar", "-cJf", archive, *options, "-C", directory, "."], check=True)
