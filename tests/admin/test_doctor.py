import json
import os
import resource
import subprocess
import sys

import pytest

from emberfs.admin.doctor.rdma import check_rdma
from emberfs.net.rdma import binding, ports
from tests.rdma.sysfs import UNUSED, add_port


def doctor(*arguments, prepare=None, **settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith("EMBERFS_")}
    env |= {f"EMBERFS_{name.upper()}": value for name, value in settings.items()}
    env["XDG_STATE_HOME"] = os.devnull  # Hides the user's own local cluster.
    command = [sys.executable, "-m", "emberfs", "doctor", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=prepare)


def test_missing_optional_things_have_remedies_and_do_not_fail():
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))

    done = doctor("--json", rdma_device="absent0", prepare=few_files)
    assert (done.returncode, done.stderr) == (0, "")
    findings = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
    assert {"FUSE", "io_uring", "RDMA library", "RDMA binding", "RDMA memlock"} < set(findings)
    assert findings["open files"]["verdict"] == findings["RDMA device"]["verdict"] == "warning"
    assert "1,024 MiB" in findings["file size"]["detail"]
    assert "1,048,576 MiB" in findings["address space"]["detail"]
    assert "only this host was checked" in findings["cluster"]["detail"]
    assert all(bool(each["remedy"]) == (each["verdict"] != "ok") for each in findings.values())


@pytest.mark.parametrize("transport", ["rdma", "pigeon"])
def test_a_transport_that_cannot_be_had_fails(transport):
    done = doctor("--transport", transport, "--rdma-device", "absent0")
    assert done.returncode == 1
    assert "\nfailed " in done.stdout and "remedy: " in done.stdout
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("port", "check", "remedy"),
    [
        ({"state": "2: INIT"}, "RDMA port", "subnet manager"),
        ({"gids": [(UNUSED, "")]}, "RDMA GID", "IP address"),
    ],
)
def test_the_first_fault_on_the_way_to_the_port_is_named(
    tmp_path, monkeypatch, port, check, remedy
):
    monkeypatch.setenv("EMBERFS_TRANSPORT", "auto")
    monkeypatch.setattr(ports, "DEVICES", tmp_path)
    add_port(tmp_path, "mlx5_0", **port)
    findings = {finding.check: finding for finding in check_rdma()}
    assert findings["RDMA device"].detail == "mlx5_0"
    assert remedy in findings[check].remedy
    assert findings["transport"].detail.startswith("tcp")


def test_a_binding_for_another_python_is_told_from_a_missing_one(tmp_path, monkeypatch):
    monkeypatch.setattr(binding, "SYSTEM_PACKAGES", str(tmp_path / "none"))
    with pytest.raises(binding.RdmaError, match="not installed; run `apt install"):
        binding._adopt_system_package()
    (tmp_path / "pyverbs").mkdir()
    (tmp_path / "pyverbs/__init__.py").touch()
    (tmp_path / "pyverbs/base.cpython-39-x86_64-linux-gnu.so").touch()
    monkeypatch.setattr(binding, "SYSTEM_PACKAGES", str(tmp_path))
    with pytest.raises(binding.RdmaError, match="not built for Python"):
        binding._adopt_system_package()
