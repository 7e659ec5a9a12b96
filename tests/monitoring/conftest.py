import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.monitoring.scraping import Scrape, metrics_address
from tests.support.cluster import LocalCluster, wait_until
from tests.support.mount import Mount

ODD_NAME = 'a "b" \\n {c="d"} é'


@pytest.fixture(scope="package")
def watched(tmp_path_factory):
    """Two managers, and a third with an odd name that has died."""
    directory = tmp_path_factory.mktemp("watched") / "c"
    with LocalCluster(directory, "--managers", 2, "--capacity", "256MiB") as cluster:
        command = [sys.executable, "-m", "emberfs", "serve", "manager", "--listen=127.0.0.1:0"]
        command += ["--name", ODD_NAME, "--data-dir", directory / "manager"]
        with subprocess.Popen(command, env=cluster.env, stderr=subprocess.DEVNULL) as extra:
            try:
                wait_until(lambda: len(cluster.services("manager")) == 3, "the third has joined")
            finally:
                extra.kill()
        cluster.odd_name = ODD_NAME
        cluster.reader = cluster.run("token", "create", "reader", "--uid", 65534).stdout.strip()
        with cluster.connect() as fs:
            fs.write_files({"/first": b"data"})
            fs.read_files(["/first"])
        yield cluster


@pytest.fixture(scope="package")
def places(watched):
    """The address of each service that runs, by its name."""
    services = watched.status()["services"]
    return {each["id"]: each["address"] for each in services if each["id"] != ODD_NAME}


@pytest.fixture(scope="package")
def from_leader(watched, places):
    def scrape():
        scrapes = (Scrape(places[name], watched.reader) for name in ("manager-1", "manager-2"))
        return next((each for each in scrapes if each.sum("emberfs_manager_leader")), None)

    return lambda: wait_until(scrape, "a manager leads")


@pytest.fixture(scope="module")
def mount(watched, tmp_path_factory):
    """It holds only a user's token."""
    token = watched.run("token", "create", "root", "--uid", 0).stdout.strip()
    as_user = SimpleNamespace(env={**watched.env, "EMBERFS_TOKEN": token})
    with Mount(as_user, tmp_path_factory.mktemp("mounted") / "m", "--metrics=127.0.0.1:0") as made:
        made.metrics = metrics_address(made.log)
        yield made
