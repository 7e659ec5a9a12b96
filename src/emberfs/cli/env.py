"""`emberfs env`."""

import shlex

from emberfs.cli.local import locks
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.options import DirectoryArgument
from emberfs.errors import SetupError


def env(path: DirectoryArgument) -> None:
    """Print the variables that point clients at the cluster in DIR, for a shell's eval."""
    directory = ClusterDirectory(path)
    plan = directory.require_plan()
    if locks.supervisor_pid(directory.path) is None:
        raise SetupError(
            f"the cluster in {directory.path} is not running; start it with `emberfs up`"
        )
    print(f"export EMBERFS_CLUSTER={shlex.quote(plan.url)}")
    print(f"export EMBERFS_TOKEN={shlex.quote(directory.token())}")
    if authority := directory.authority():
        print(f"export EMBERFS_TLS_CA={shlex.quote(authority)}")
