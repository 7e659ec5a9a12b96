"""A cluster for the emulated guest, where a new Python takes longer to start than a test to run.

So its services and commands are forked from the tests' process, which has imported them once.
"""

import importlib
import logging
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest import mock

from emberfs.admin.cluster import Cluster
from emberfs.cli.main import main
from emberfs.net.rdma import ports
from tests.faults.services import PORT, Services, role_of

_MODULES = ("cli.serve", "cli.services.wiring", "meta.service", "storage.service", "kv.embedded")
_PATIENCE = (
    "chains.managers.ATTEMPT_SECONDS",
    "net.client.CONNECT_SECONDS",
    "storage.heartbeat.STALLED_SECONDS",
    "storage.link.ATTEMPT_SECONDS",
    "storage.link.STUCK_SECONDS",
)
"""Raised, since on a busy host the guest's retries would crowd out the answers to them."""


def wait_until(condition, what):
    """Looks seldom, since each look takes time from the services."""
    deadline = time.monotonic() + 800
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(1)


class _Command(multiprocessing.get_context("fork").Process):
    def __init__(self, arguments, env, log, devices=ports.DEVICES):
        super().__init__()
        self._arguments, self._env, self._log, self._devices = arguments, env, log, devices
        self.start()

    def run(self):
        os.environ.clear()
        os.environ.update(self._env)
        logging.root.handlers.clear()
        ports.DEVICES = self._devices
        for constant in _PATIENCE:
            mock.patch(f"emberfs.{constant}", 60.0).start()
        sys.argv = ["emberfs", *map(str, self._arguments)]
        sys.stdout = sys.stderr = self._log.open("a", buffering=1)
        main()

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        self.join()


class ForkedServices(Services):
    def __init__(self, directory):
        super().__init__(directory, lease_seconds=40)
        self.without_device = set()
        for module in _MODULES:
            importlib.import_module(f"emberfs.{module}")

    def start(self, *names):
        for name in names:
            role = role_of(name)
            arguments = ["serve", role, f"--name={name}", f"--data-dir={self.data_dir(name)}"]
            arguments += [f"--listen={self.network.host(name)}:{PORT}", *self._flags[role]]
            devices = Path("/nonexistent") if name in self.without_device else ports.DEVICES
            log = self.directory / "logs" / f"{name}.log"
            self.processes[name] = _Command(arguments, self._env, log, devices)

    def output(self, *arguments):
        """Of a command that must succeed."""
        log = self.directory / "output"
        log.write_text("")
        command = _Command(arguments, self._env, log)
        command.wait()
        assert command.exitcode == 0, log.read_text()
        return log.read_text()

    def status(self):
        try:
            return self.ask(Cluster.look, timeout_seconds=60)
        except OSError:
            return super().status()

    def wait_healthy(self):
        wait_until(self.is_healthy, "the cluster is healthy")

    def __exit__(self, *_):
        super().__exit__()
        # They vanish with the guest. pytest shows this only beside a failure.
        for log in sorted((self.directory / "logs").iterdir()):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")
