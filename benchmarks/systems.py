"""Start and stop the file systems, each with three copies of all data."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import emberfs
from benchmarks.driver import command
from emberfs.errors import SetupError

PEERS = {"moosefs": "MooseFS", "glusterfs": "GlusterFS", "seaweedfs": "SeaweedFS"}
COPIES = 3

_PEER_SCRIPT = Path(__file__).with_name("peer")
_EMBERFS = (sys.executable, "-m", "emberfs")
_MOUNT_SECONDS = 60


class Peer:
    def __init__(self, name: str, directory: Path) -> None:
        self._name = name
        self._directory = directory
        self.mountpoint = directory / "mnt"
        self.data_directories = [directory / f"data{copy + 1}" for copy in range(COPIES)]

    @contextmanager
    def running(self) -> Iterator["Peer"]:
        try:
            command(_PEER_SCRIPT, "up", self._name, self._directory)
            yield self
        finally:
            command(_PEER_SCRIPT, "down", self._name, self._directory)

    def remount(self) -> None:
        command(_PEER_SCRIPT, "remount", self._name, self._directory)

    @property
    def mount_pid(self) -> int:
        return int((self._directory / "run/mount.pid").read_text())

    @property
    def server_pids(self) -> list[int]:
        files = (self._directory / "run").rglob("*.pid")
        return [int(file.read_text()) for file in files if file.name != "mount.pid"]


class Cluster:
    """A private emberfs cluster with the default settings."""

    def __init__(self, directory: Path) -> None:
        self.state_directory = directory / "cluster"
        self._mount_log = directory / "mount.log"
        self.mountpoint = directory / "mnt"
        # Its own state home, so that it does not become the user's "running local cluster".
        self.env = {**os.environ, "XDG_STATE_HOME": str(directory / "home")}

    @contextmanager
    def running(self) -> Iterator["Cluster"]:
        self.mountpoint.mkdir(parents=True)
        copies = (f"--storage={COPIES}", f"--replicas={COPIES}")
        try:
            self._run("up", self.state_directory, *copies, "--port=0", "--detach")
            words = shlex.split(self._run("env", self.state_directory))
            self.env.update(word.partition("=")[::2] for word in words if "=" in word)
            yield self
        finally:
            if self.state_directory.exists():
                self._run("down", self.state_directory)

    def connect(self) -> "emberfs.Client":
        return emberfs.connect(self.env["EMBERFS_CLUSTER"], token=self.env["EMBERFS_TOKEN"])

    def services(self) -> list[dict[str, Any]]:
        """Raises unless every chain has all its copies, without which no figure counts."""
        status = json.loads(self._run("status", "--json"))
        if not status["healthy"]:
            raise SetupError("the emberfs cluster has lost a replica; run again on a quiet machine")
        return list(status["services"])

    @property
    def data_directories(self) -> list[Path]:
        return [Path(each["data_dir"]) for each in self.services() if each["role"] == "storage"]

    @property
    def server_pids(self) -> list[int]:
        return [each["pid"] for each in self.services()]

    @contextmanager
    def mounted(self, *flags: str) -> Iterator[int]:
        """Yields the mount's process id."""
        with self._mount_log.open("w") as log:
            process = subprocess.Popen(
                (*_EMBERFS, "mount", self.mountpoint, *flags),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + _MOUNT_SECONDS
            while not self.mountpoint.is_mount():
                if process.poll() is not None or time.monotonic() > deadline:
                    reason = self._mount_log.read_text().strip().rpartition("\n")[2]
                    raise SetupError(f"emberfs did not mount: {reason}")
                time.sleep(0.1)
            yield process.pid
        finally:
            self._unmount(process)

    def _unmount(self, process: subprocess.Popen[bytes]) -> None:
        # This fails if it never mounted, and then there is nothing to wait for.
        unmount = subprocess.run(("fusermount3", "-uz", self.mountpoint), capture_output=True)
        try:
            process.wait(0 if unmount.returncode else _MOUNT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _run(self, *arguments: str | Path) -> str:
        return command(*_EMBERFS, *arguments, env=self.env)


class ClusterMount:
    """A cluster's mount, handled as a peer's is."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._stack = ExitStack()
        self.mountpoint = cluster.mountpoint
        self.data_directories = cluster.data_directories
        self.mount_pid: int

    @property
    def server_pids(self) -> list[int]:
        return self._cluster.server_pids

    @contextmanager
    def running(self) -> Iterator["ClusterMount"]:
        with self._stack:
            self.remount()
            yield self

    def remount(self) -> None:
        self._stack.close()
        self.mount_pid = self._stack.enter_context(self._cluster.mounted())
        # The peers' script writes such a file too, so all start with their connections made.
        probe = self.mountpoint / ".probe"
        probe.write_text("ok")
        probe.unlink()
