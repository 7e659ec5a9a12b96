"""The repository's compose cluster, under a name and with images of its own."""

import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.cluster import standins
from tests.cluster.docker import docker, inspect, run
from tests.support.cluster import wait_until

ROOT = Path(__file__).parents[2]
STORAGE = [f"storage-{number}" for number in (1, 2, 3, 4)]
SERVICES = ["manager-1", "manager-2", "meta-1", "meta-2", *STORAGE]


class Project:
    def __init__(self, scratch):
        self.name = f"emberfs-test-{secrets.token_hex(4)}"
        self._scratch = scratch
        self._server = os.environ.get("EMBERFS_TEST_FDBSERVER")
        self.database = "foundationdb" if self._server else "postgresql"
        self.image = f"{self.name}:{self.database}"
        self._base = os.environ.get("EMBERFS_TEST_BASE_IMAGE")
        # Where this machine reaches its packages, a container on a bridge may not.
        build = {"network": "host", "args": standins.PROXIES}
        override = scratch / "build.json"
        override.write_text(json.dumps({"services": {"init": {"build": build}}}))
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("EMBERFS_")}
        self.env |= {
            "COMPOSE_PROJECT_NAME": self.name,
            "COMPOSE_FILE": f"{ROOT / 'compose.yaml'}:{override}",
            "EMBERFS_DATABASE": self.database,
            "EMBERFS_IMAGE": self.name,
            "EMBERFS_BASE_IMAGE": self._base or f"{self.name}:base",
            "EMBERFS_FDB_IMAGE": f"{self.name}:database",
            "EMBERFS_POSTGRES_IMAGE": f"{self.name}:database",
        }

    def make_images(self):
        base, database = self.env["EMBERFS_BASE_IMAGE"], f"{self.name}:database"
        if not self._base:
            standins.make_base(base, self.name, self._scratch)
        if self._server:
            standins.make_foundationdb(database, base, Path(self._server), self._scratch)
        else:
            standins.make_postgresql(database, base)

    def start(self):
        return run(ROOT / "scripts/cluster", env=self.env)

    def compose(self, *arguments):
        return run(ROOT / "scripts/compose", *arguments, env=self.env)

    def containers(self, *labels):
        labels = [f"com.docker.compose.project={self.name}", *labels]
        return docker("ps", "-aq", *(f"--filter=label={each}" for each in labels)).split()

    def container(self, service):
        labels = f"com.docker.compose.service={service}", "com.docker.compose.oneoff=False"
        [found] = self.containers(*labels)
        return found

    def shell(self, container, script):
        return docker("exec", container, "bash", "-euo", "pipefail", "-c", script)

    def add_client(self):
        """A second mount, in a container of its own."""
        name = f"{self.name}-client-{secrets.token_hex(2)}"
        self.compose("run", "--detach", "--no-deps", "--name", name, "client")
        wait_until(lambda: health(name) == "healthy", "the second client has mounted", 300)
        return name

    def start_container(self, *arguments):
        """One that Compose does not know of, but that is removed with the project."""
        label = f"--label={standins.LABEL}-container={self.name}"
        return docker("run", "--detach", label, *arguments).strip()

    def status(self):
        command = ["emberfs", "status", "--json", "--timeout=120"]
        return json.loads(docker("exec", self.container("client"), *command))

    def replica_states(self, service):
        replicas = [replica for chain in self.status()["chains"] for replica in chain["replicas"]]
        return {replica["state"] for replica in replicas if replica["service"] == service}

    def wait_dropped(self, service):
        wait_until(lambda: self.replica_states(service) == {"offline"}, f"{service} is out", 180)

    def wait_healthy(self):
        def is_whole():
            status = self.status()
            running = [each["id"] for each in status["services"] if each["state"] != "down"]
            return status["healthy"] and status["writable"] and running == SERVICES

        wait_until(is_whole, "every service runs and every replica serves", 300)

    def logs(self, *options):
        return {
            inspect(each)["Name"]: docker("logs", *options, each, stderr=subprocess.STDOUT)
            for each in self.containers()
        }

    def remove_containers(self):
        others = docker("ps", "-aq", f"--filter=label={standins.LABEL}-container={self.name}")
        if found := {*self.containers(), *others.split()}:
            docker("rm", "--force", "--volumes", *found)

    def remove(self):
        self.remove_containers()
        self.compose("down", "--volumes")
        if tags := docker("images", "--format={{.Repository}}:{{.Tag}}", self.name).split():
            # On a base that was given, the layers stay, so that the next run need not build them.
            docker("rmi", *["--no-prune"] * bool(self._base), *tags)
        docker("image", "prune", "--force", f"--filter=label={standins.LABEL}={self.name}")


def health(container):
    return inspect(container)["State"]["Health"]["Status"]


def address(container):
    networks = inspect(container)["NetworkSettings"]["Networks"]
    return networks[min(networks)]["IPAddress"]
