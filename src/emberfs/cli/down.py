"""`emberfs down`."""

import os
import signal
import time
from contextlib import suppress

from emberfs.cli.local import locks
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.options import DirectoryArgument
from emberfs.client.credentials import forget_local
from emberfs.errors import SetupError

# Longer than the supervisor takes to kill a service that will not stop.
KILL_AFTER_SECONDS = 45
GIVE_UP_SECONDS = 60


def down(path: DirectoryArgument) -> None:
    """Stop the local cluster in DIR, keeping its data."""
    directory = ClusterDirectory(path)
    directory.require_plan()
    began = time.monotonic()
    was_running = False
    while (waited_seconds := time.monotonic() - began) < GIVE_UP_SECONDS:
        # Asked afresh each time: the lock's holder is ours, while a remembered pid may not be.
        pid = locks.supervisor_pid(directory.path)
        if pid == 0:
            raise SetupError(f"{directory.path} is run from another container; stop it there")
        if pid:
            with suppress(ProcessLookupError):
                if waited_seconds > KILL_AFTER_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                elif not was_running:
                    os.kill(pid, signal.SIGTERM)
                    os.kill(pid, signal.SIGCONT)
            was_running = True
        with locks.lock_directory(directory.path, wait_seconds=0.5) as lock:
            if lock is not None:
                directory.withdraw_url()
                with suppress(OSError):
                    forget_local(directory.path)
                print("The cluster has stopped." if was_running else "The cluster was not running.")
                return
    raise SetupError(
        f"some services in {directory.path} have not exited after {GIVE_UP_SECONDS} s; "
        "check its disk, then try again"
    )
