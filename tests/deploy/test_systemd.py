"""The units and example files in deploy/systemd."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.machines import PROGRAM, UNITS, Machines, read_unit
from tests.support.cluster import wait_until
from tests.support.mount import require_fuse

SERVICES = ["emberfs-manager.service", "emberfs-meta@1.service", "emberfs-storage@nvme0.service"]
NODES = {"node1": SERVICES, "node2": SERVICES, "node3": SERVICES[2:]}

# In a mount namespace of its own, so the host's /usr/local/bin stays as it is.
MOUNT = """
set -e
mount --bind bin /usr/local/bin
mount "$1" "$2" -t "$3" -o "$4"
trap 'umount "$2"' EXIT
echo mounted >"$2/file"
"""


@pytest.fixture
def analyze(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    shutil.copytree(UNITS, tmp_path, dirs_exist_ok=True)
    for unit in tmp_path.glob("*.service"):
        unit.write_text(unit.read_text().replace("/opt/emberfs/bin/emberfs", str(PROGRAM)))

    def run(*arguments):
        env = {**os.environ, "SYSTEMD_UNIT_PATH": f"{tmp_path}:"}
        command = ["systemd-analyze", *arguments]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_systemd_finds_no_fault_in_the_units(analyze, tmp_path):
    done = analyze("verify", *SERVICES, "mnt-ember.mount", "mnt-ember.automount")
    # It only warns of a key that it does not know, and also of the machine's own units.
    ours = [line for line in done.stderr.splitlines() if "ember" in line or str(tmp_path) in line]
    assert (done.returncode, ours) == (0, [])


@pytest.mark.parametrize("name", SERVICES)
def test_systemd_applies_the_shared_hardening_to_each_service(analyze, name):
    done = analyze("security", "--offline=true", "--json=short", name)
    safe = {each["json_field"] for each in json.loads(done.stdout) if each["set"]}
    assert {"UserOrDynamicUser", "NoNewPrivileges", "ProtectSystem"} <= safe


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    directory = tmp_path_factory.mktemp("machines")
    with Machines(directory) as running:
        for host, units in NODES.items():
            for unit in units:
                running.start(host, unit)

        def is_whole():
            assert [each.args for each in running.processes if each.poll() is not None] == []
            done = command(running, "status", "--json", "--timeout=1")
            status = json.loads(done.stdout or "{}")
            return status.get("writable") and len(status["services"]) == len(running.processes)

        wait_until(is_whole, "every unit has joined")
        yield running
    shutil.rmtree(directory)


def command(machines, *arguments):
    [url] = read_unit("mnt-ember.mount")["What"]
    env = {"EMBERFS_CLUSTER": machines.place("node1", url), "EMBERFS_TOKEN": machines.token}
    return subprocess.run([PROGRAM, *arguments], env=env, capture_output=True, text=True)


def test_the_units_and_their_example_files_make_a_cluster(machines):
    assert command(machines, "cp", __file__, "ember:///copy").returncode == 0
    assert command(machines, "cat", "/copy").stdout == Path(__file__).read_text()
    services = json.loads(command(machines, "status", "--json").stdout)["services"]
    [disk] = [each for each in services if each["id"] == "node3-nvme0"]
    assert disk["address"] == machines.place("node3", "node3:7420")
    [writable] = read_unit(SERVICES[2])["ReadWritePaths"]
    assert Path(disk["data_dir"]).is_relative_to(
        machines.place("node3", writable.replace("%i", "nvme0"))
    )


def test_the_mount_unit_mounts_it(machines, tmp_path):
    require_fuse()
    if os.geteuid():
        pytest.skip("only root mounts through mount(8)")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/emberfs").symlink_to(PROGRAM)
    unit = read_unit("mnt-ember.mount")
    values = [machines.place("node3", *unit[key]) for key in ("What", "Where", "Type", "Options")]
    subprocess.run(
        ["unshare", "--mount", "sh", "-c", MOUNT, "sh", *values],
        cwd=tmp_path,
        env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
        check=True,
    )
    assert command(machines, "cat", "/file").stdout == "mounted\n"
