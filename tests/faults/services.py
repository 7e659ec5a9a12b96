"""A cluster of `emberfs serve` processes that nothing supervises, so the dead stay dead."""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import emberfs
from emberfs.admin.cluster import Cluster
from emberfs.errors import RpcError
from emberfs.proto.manager_pb2 import OFFLINE, Status
from emberfs.runtime import Runtime
from tests.support.cluster import wait_until

PORT = 7411
ROOT = Path(__file__).parents[2]


class Loopback:
    """Gives each service an address of its own, which no other cluster on this machine has."""

    def __init__(self):
        self._prefix = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(256)}"
        self._hosts = {}

    def host(self, name):
        return self._hosts.setdefault(name, f"{self._prefix}.{len(self._hosts) + 1}")

    def launcher(self, name):
        return []


class Services:
    """Services are named as `storage-1`. `alteration` names one in tests.faults.altered."""

    def __init__(
        self,
        directory,
        *,
        managers=1,
        meta=1,
        storage=3,
        lease_seconds=None,
        capacity=None,
        network=None,
        alteration=None,
        manager_flags=(),
    ):
        self.directory = Path(directory)
        self.network = network or Loopback()
        counts = {"manager": managers, "meta": meta, "storage": storage}
        self.names = [f"{role}-{n + 1}" for role, count in counts.items() for n in range(count)]
        self.addresses = [f"{self.network.host(name)}:{PORT}" for name in self.of("manager")]
        self.url, self.token = "ember://" + ",".join(self.addresses), secrets.token_hex(16)
        self.processes = {}
        self._alteration = alteration
        self._flags = {"manager": [f"--disks={storage}"], "meta": [], "storage": []}
        self._flags["manager"] += [f"--lease-seconds={lease_seconds}"] if lease_seconds else []
        self._flags["manager"] += manager_flags
        self._flags["storage"] += [f"--capacity={capacity}"] if capacity else []
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("EMBERFS_")}
        self._env |= {"EMBERFS_CLUSTER": self.url, "EMBERFS_TOKEN": self.token}

    def __enter__(self):
        (self.directory / "logs").mkdir(parents=True, exist_ok=True)
        try:
            self.start(*self.names)
            self.wait_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)

    def of(self, role):
        return [name for name in self.names if role_of(name) == role]

    def data_dir(self, name):
        """Managers share one store, and so do meta servers."""
        return self.directory / (name if role_of(name) == "storage" else role_of(name))

    def start(self, *names, port=PORT, alteration=None, flags=()):
        alteration = alteration or self._alteration
        program = ["tests.faults.altered", alteration] if alteration else ["emberfs"]
        for name in names:
            assert name not in self.processes
            role = role_of(name)
            command = [*self.network.launcher(name), sys.executable, "-m", *program]
            command += ["serve", role, f"--name={name}", f"--data-dir={self.data_dir(name)}"]
            command += [f"--listen={self.network.host(name)}:{port}", *self._flags[role], *flags]
            with (self.directory / "logs" / f"{name}.log").open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def signal(self, name, number):
        self.processes[name].send_signal(number)

    def kill(self, *names):
        for name in names:
            self.signal(name, signal.SIGKILL)
        for name in names:
            self.processes.pop(name).wait()

    def stop(self, name):
        self.signal(name, signal.SIGTERM)
        assert self.processes.pop(name).wait() == 0

    def empty(self, name):
        assert role_of(name) == "storage" and name not in self.processes
        shutil.rmtree(self.data_dir(name))

    def check_alive(self):
        for name, process in list(self.processes.items()):
            if process.poll() not in (None, -signal.SIGKILL):
                log = (self.directory / "logs" / f"{name}.log").read_text()
                raise AssertionError(f"{name} ended by itself:\n{log[-3000:]}")

    def connect(self, **options):
        return emberfs.connect(self.url, token=self.token, **options)

    def run(self, *arguments):
        command = [sys.executable, "-m", "emberfs", *map(str, arguments)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=600)

    def ask(self, question, timeout_seconds=30):
        """Awaits `question(cluster)`, where that is an emberfs.admin Cluster."""

        async def run():
            async with Cluster(Runtime(), self.addresses, self.token, timeout_seconds) as cluster:
                return await question(cluster)

        return asyncio.run(run())

    def status(self):
        """Empty while no manager leads."""
        try:
            return self.ask(Cluster.look, timeout_seconds=1)
        except (ConnectionRefusedError, RpcError):
            return Status()

    def chains(self):
        return list(self.ask(Cluster.look).routing.chains)

    def chains_of(self, inode):
        """By id, in the order of the file's stripe: the names of the replicas from head to tail."""
        content = self.ask(lambda cluster: cluster.examine([inode]))[inode].content
        status = self.ask(Cluster.look)
        names = {service.disk: service.name for service in status.services}
        chains = {c.id: [names[r.disk] for r in c.replicas] for c in status.routing.chains}
        return {chain: chains[chain] for chain in content.chains}

    def service(self, name):
        return wait_until(
            lambda: next((s for s in self.status().services if s.name == name), None),
            f"{name} is known",
        )

    def leader(self):
        return wait_until(
            lambda: next((s.name for s in self.status().services if s.state == "leader"), None),
            "a manager leads",
        )

    def is_healthy(self):
        """With the processes that run now: the manager's view lags a kill."""
        self.check_alive()
        status = self.status()
        seen = {(s.name, s.pid) for s in status.services if s.state != "down"}
        running = {(name, process.pid) for name, process in self.processes.items()}
        return status.healthy and status.writable and seen == running

    def wait_dropped(self, name):
        disk = self.service(name).disk

        def is_dropped():
            replicas = [r for chain in self.status().routing.chains for r in chain.replicas]
            return {r.state for r in replicas if r.disk == disk} == {OFFLINE}

        wait_until(is_dropped, f"the chains go on without {name}")

    def wait_healthy(self):
        wait_until(self.is_healthy, "the cluster is healthy", seconds=180)


def role_of(name):
    return name.partition("-")[0]
