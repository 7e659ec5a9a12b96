import socket
import subprocess
import sys

import pytest

from emberfs.cli.services.config import read_config
from emberfs.cli.services.process import advertised_address
from emberfs.errors import SetupError
from tests.cli.shell import until
from tests.support.cluster import wait_until

KNOWN = ("data_dir", "name", "direct", "token")
CLEAN = 'data_dir = "disk"\nname = "Rack-1"\ndirect = true\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        CLEAN.replace("data_dir", "Data-Dir").replace("name", "NAME").encode(),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "s.toml").write_bytes(saved)
    expected = {"data_dir": str(tmp_path / "disk"), "name": "Rack-1", "direct": "True"}
    assert read_config(tmp_path / "s.toml", KNOWN) == expected


def test_a_tilde_that_names_no_user_stays_as_in_a_shell(tmp_path):
    (tmp_path / "s.toml").write_text('data_dir = "~no-such-user"')
    assert read_config(tmp_path / "s.toml", KNOWN) == {"data_dir": str(tmp_path / "~no-such-user")}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b'data_dri = "a"', "'data_dri' is not a setting.*use data_dir$"),
        (b'name = "a"\nNAME = "b"', "set twice"),
        (b'name = ["a"]', "not one value"),
        (b'data_dir = ""', "is empty"),
        (b"token = secret", "not TOML.*line 1"),
        (b'name = "\xe9"', "not UTF-8"),
    ],
)
def test_a_doubtful_config_file_is_refused(tmp_path, saved, cause):
    (tmp_path / "s.toml").write_bytes(saved)
    with pytest.raises(SetupError, match=cause) as refusal:
        read_config(tmp_path / "s.toml", KNOWN)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("bound", "advertise", "expected"),
    [
        ("127.0.0.1:5", None, "127.0.0.1:5"),
        ("0.0.0.0:5", None, f"{socket.gethostname()}:5"),
        ("0.0.0.0:5", "node", "node:5"),
        ("0.0.0.0:5", "node:6", "node:6"),
        ("[::]:5", "[::1]", "[::1]:5"),
    ],
)
def test_the_advertised_address_is_completed_from_the_bound_one(bound, advertise, expected):
    assert advertised_address(bound, advertise) == expected


def test_services_started_by_hand_form_a_cluster(shell, tmp_path):
    (tmp_path / "manager.toml").write_text(
        'data_dir = "m"\nlisten = "127.0.0.1:0"\nreplicas = 1\nname = "file"\ntoken = "file"'
    )
    shell.env |= {"EMBERFS_TOKEN": "variable", "EMBERFS_NAME": "variable"}
    manager = shell.start("serve", "manager", "--config", "manager.toml", "--name", "flag")
    address = until(lambda: manager.stderr.readline().partition(b"reached at ")[2].rstrip(b'"\n'))
    address = address.decode().strip()
    del shell.env["EMBERFS_NAME"]
    shell.env["EMBERFS_CLUSTER"] = f"ember://{address}"
    meta = shell.start("serve", "meta", "--data-dir", "names")
    storage = shell.start("serve", "storage", "--data-dir", "disk", "--advertise", "localhost")

    shell.ok("cp", "manager.toml", "ember:///")
    services = shell.services()
    assert services["flag"]["pid"] == manager.pid
    disk = services[f"{socket.gethostname()}:{tmp_path / 'disk'}"]
    assert disk["address"].startswith("localhost:")
    assert "in use" in shell.refuses("serve", "meta", "--data-dir", "names", "--listen", address)
    assert "in use" in shell.refuses("serve", "storage", "--data-dir", "disk")
    assert "token" in shell.refuses("status", "--token", "file")
    for service in (storage, meta, manager):
        service.terminate()
        assert service.wait() == 0


FAULTY = """
import asyncio, sys
from emberfs.cli.services.process import Endpoint, run_service
from emberfs.net.metrics import Monitor
from emberfs.net.rpc import Handlers
from emberfs.runtime.tasks import Tasks

class Faulty:
    handlers = Handlers

    async def fail(self):
        raise KeyError("planted")

    async def run(self):
        if sys.argv[1] == "task":
            Tasks().spawn(self.fail())
            await asyncio.Event().wait()
        elif sys.argv[1] == "run":
            await self.fail()

run_service(Endpoint(2, None, "127.0.0.1:0", None, "token"), lambda *_: (Faulty(), Monitor))
"""


@pytest.mark.parametrize(
    ("fault", "cause"), [("task", "planted"), ("run", "planted"), ("return", "work ended")]
)
def test_a_fault_in_background_work_ends_the_process(fault, cause):
    done = subprocess.run([sys.executable, "-c", FAULTY, fault], capture_output=True, timeout=60)
    assert done.returncode == 1
    assert cause in done.stderr.decode().splitlines()[-1]


@pytest.mark.parametrize("role", ["meta", "storage"])
def test_a_service_says_which_manager_it_waits_for(tmp_path, role):
    with socket.socket() as refusing, (tmp_path / "log").open("w") as log:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        command = [sys.executable, "-m", "emberfs", "serve", role, "--data-dir", tmp_path / role]
        command += ["--cluster", f"ember://{address}", "--token", "any"]
        service = subprocess.Popen(command, stderr=log)
        try:
            wait_until(lambda: "waiting for" in (tmp_path / "log").read_text(), "it says so")
            assert service.poll() is None
        finally:
            service.kill()
            service.wait()
    assert f"waiting for a manager at {address}" in (tmp_path / "log").read_text()
