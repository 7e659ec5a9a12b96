"""A real local cluster, run through the command line as a user would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import emberfs


def wait_until(condition, what, seconds=90):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result


class LocalCluster:
    def __init__(self, directory, *up_flags):
        self.directory = Path(directory)
        self.url = self.token = None
        self._flags = [str(flag) for flag in up_flags]
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("EMBERFS_")}
        # Keeps the user's own local cluster as their default.
        self.env["XDG_STATE_HOME"] = f"{self.directory}.state"

    def __enter__(self):
        return self.up()

    def __exit__(self, *_):
        self.down()

    def up(self):
        self.run("up", self.directory, "--port", 0, "--detach", *self._flags)
        self.url = (self.directory / "url").read_text().strip()
        self.token = (self.directory / "token").read_text().strip()
        self.env |= {"EMBERFS_CLUSTER": self.url, "EMBERFS_TOKEN": self.token}
        return self

    def down(self):
        self.run("down", self.directory, check=False)

    def run(self, *arguments, check=True, **options):
        command = [sys.executable, "-m", "emberfs", *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 180, **options}
        done = subprocess.run(command, env=self.env, **options)
        assert not check or done.returncode == 0, f"{arguments}: {done.stdout}{done.stderr}"
        return done

    def connect(self, **options):
        return emberfs.connect(self.url, token=self.token, **options)

    def status(self):
        return json.loads(self.run("status", "--json", check=False).stdout)

    def services(self, role):
        return [service for service in self.status()["services"] if service["role"] == role]

    def wait_healthy(self):
        wait_until(lambda: self.status()["healthy"], "the cluster is healthy")
