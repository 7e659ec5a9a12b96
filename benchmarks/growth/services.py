"""A cluster whose storage services are started one by one, each where its caller wants it."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import emberfs
from benchmarks.driver import command
from emberfs.errors import SetupError

_EMBERFS = (sys.executable, "-m", "emberfs")
_READY_SECONDS = 90
_STOP_SECONDS = 20


class Services:
    def __init__(self, directory: Path, address: str) -> None:
        with socket.create_server((address, 0)) as probe:
            self._manager = f"{address}:{probe.getsockname()[1]}"
        self._directory = directory
        self._address = address
        self._url, self._token = f"ember://{self._manager}", secrets.token_hex(32)
        self._env = {**os.environ, "EMBERFS_CLUSTER": self._url, "EMBERFS_TOKEN": self._token}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    @contextmanager
    def running(self, disks: int, replicas: int) -> Iterator["Services"]:
        self._directory.mkdir()
        try:
            layout = (f"--disks={disks}", f"--replicas={replicas}")
            self._start("manager", "manager", (), f"--listen={self._manager}", *layout)
            self._start("meta", "meta", (), f"--listen={self._address}:0")
            yield self
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()

    def start_storage(self, name: str, address: str, prefix: Sequence[str] = ()) -> int:
        """Returns its process id."""
        return self._start("storage", name, prefix, f"--listen={address}:0")

    def stop(self, name: str) -> None:
        self._processes[name].terminate()
        self._processes[name].wait(_STOP_SECONDS)
        del self._processes[name]

    def data_directory(self, name: str) -> Path:
        return self._directory / name

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _READY_SECONDS
        while time.monotonic() < deadline:
            self.check_alive()
            with suppress(SetupError):
                status = json.loads(command(*_EMBERFS, "status", "--json", env=self._env))
                up = {each["id"] for each in status["services"] if each["state"] != "down"}
                if status["healthy"] and status["writable"] and up >= set(self._processes):
                    return
        raise SetupError(f"the cluster is not healthy after {_READY_SECONDS} s")

    def check_alive(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                log = (self._directory / f"{name}.log").read_text().strip()
                raise SetupError(f"{name} has ended: {log.splitlines()[-1] if log else 'killed'}")

    def connect(self) -> emberfs.Client:
        return emberfs.connect(self._url, token=self._token)

    def _start(self, role: str, name: str, prefix: Sequence[str], *flags: str) -> int:
        place = (f"--name={name}", f"--data-dir={self.data_directory(name)}")
        with (self._directory / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                (*prefix, *_EMBERFS, "serve", role, *place, *flags),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                start_new_session=True,
            )
        return self._processes[name].pid
