import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from emberfs.chunk import MAX_REPLICAS
from emberfs.cli.local import locks
from emberfs.cli.local.directory import MARKER, ClusterDirectory
from emberfs.cli.local.plan import Plan
from tests.cli.shell import SMALL, alive, one_line, until


def variables(shell, directory):
    lines = shell.ok("env", directory).splitlines()
    return dict(line.removeprefix("export ").split("=", 1) for line in lines)


def test_a_cluster_comes_back_with_its_shape_url_and_files(shell, tmp_path):
    (tmp_path / "note").write_text("kept")
    shape = ("--storage", 2, "--replicas", 2, "--meta", 2, "--managers", 2, "--port", 0)
    shell.ok("up", "c", *shape, "--detach")
    first = variables(shell, "c")
    status = json.loads(shell.ok("status", "--json"))
    assert status["healthy"] is True
    assert [(each["role"], each["id"]) for each in status["services"]] == [
        (role, f"{role}-{number}") for role in ("manager", "meta", "storage") for number in (1, 2)
    ]
    for each in status["services"]:
        assert {"data_dir", "used_bytes"} <= each.keys() or each["role"] != "storage"
        assert "data_dir" not in each or each["role"] == "storage"
    for chain in status["chains"]:
        replicas = sorted((each["service"], each["state"]) for each in chain["replicas"])
        assert replicas == [("storage-1", "serving"), ("storage-2", "serving")]
    pids = {each["pid"] for each in status["services"]}
    assert len(pids) == 6

    token = first["EMBERFS_TOKEN"].encode()
    assert (tmp_path / "c/token").stat().st_mode & 0o777 == 0o600
    assert not any(token in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in pids)
    assert "in use" in shell.refuses("up", "c", "--detach")
    assert shell.ok("status").startswith("Healthy")
    shell.ok("cp", "note", "ember:///")

    shell.ok("down", "c")
    assert not any(map(alive, pids))
    logs = [log.read_bytes() for log in (tmp_path / "c/logs").iterdir()]
    assert len(logs) == 7
    assert not any(token in log or b"Traceback" in log for log in logs)
    assert "not running" in shell.refuses("env", "c")
    assert "no local cluster" in shell.refuses("status")
    assert "--replicas 2" in shell.refuses("up", "c", "--replicas", 1)

    shell.ok("up", "c", "--detach")
    assert variables(shell, "c") == first
    assert len(shell.services()) == 6
    assert shell.ok("cat", "/note") == "kept"


def test_services_are_restarted_and_never_outlive_their_supervisor(shell, tmp_path):
    supervisor = shell.start("up", "c", *SMALL)
    assert b"is up" in supervisor.stdout.readline()
    before = shell.services()
    for each in before.values():
        os.kill(each["pid"], signal.SIGKILL)

    def restarted():
        done = shell.run("status", "--json")
        now = json.loads(done.stdout)["services"] if done.returncode == 0 else []
        return len(now) == 3 and all(alive(each["pid"]) for each in now) and now

    after = until(restarted)
    assert [each["address"] for each in after] == [each["address"] for each in before.values()]

    os.kill(after[-1]["pid"], signal.SIGSTOP)
    supervisor.kill()
    until(lambda: not any(alive(each["pid"]) for each in after))
    assert "not running" in shell.refuses("env", "c")
    assert "no local cluster" in shell.refuses("status")
    assert "not running" in shell.ok("down", "c")


def test_a_taken_port_moves_the_cluster_and_ctrl_c_stops_it(shell, tmp_path):
    shell.ok("up", "c", *SMALL, "--detach")
    port = int(shell.services()["manager-1"]["address"].rpartition(":")[2])
    shell.ok("down", "c")
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port} is in use" in shell.refuses("up", "c", "--port", port)
        supervisor = shell.start("up", "c")
        assert b"is up" in supervisor.stdout.readline()
        assert b"new URL" in supervisor.stderr.readline()
    services = shell.services()
    supervisor.send_signal(signal.SIGINT)
    assert supervisor.wait() == 0
    assert not any(alive(each["pid"]) for each in services.values())

    (tmp_path / "c/meta").rename(tmp_path / "moved")
    assert "is gone" in shell.refuses("up", "c")


def test_a_moved_cluster_stops_and_leaves_its_old_path_alone(shell, tmp_path):
    supervisor = shell.start("up", "c", *SMALL)
    assert b"is up" in supervisor.stdout.readline()
    supervisor.send_signal(signal.SIGSTOP)
    (tmp_path / "c").rename(tmp_path / "moved")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/url").write_text("another's")
    supervisor.send_signal(signal.SIGCONT)
    assert "moved or removed" in one_line(supervisor.communicate(timeout=120)[1].decode())
    assert (tmp_path / "c/url").read_text() == "another's"
    with locks.lock_directory(tmp_path / "moved", 0) as lock:
        assert lock is not None
    shutil.rmtree(tmp_path / "c")


def test_a_failed_start_reports_the_services_own_line(shell, tmp_path):
    shell.ok("up", "c", *SMALL, "--detach")
    shell.ok("down", "c")
    (tmp_path / "c/storage-1").rename(tmp_path / "disk")
    (tmp_path / "c/storage-1").mkdir()
    (tmp_path / "c/storage-1/thesis.txt").write_text("mine")
    line = shell.refuses("up", "c", "--detach")
    assert (
        line.removeprefix("error: storage-1: ") in (tmp_path / "c/logs/storage-1.log").read_text()
    )
    with locks.lock_directory(tmp_path / "c", 0) as lock:
        assert lock is not None
    assert (tmp_path / "c/storage-1/thesis.txt").read_text() == "mine"


def test_a_refused_up_leaves_nothing_behind(shell, tmp_path):
    assert "3 replicas need 3 storage disks" in shell.refuses("up", "c", "--storage", 2, "--detach")
    assert "secret" not in shell.refuses("up", "c", "--engine", "mysql://me:secret@localhost/x")
    many = MAX_REPLICAS + 1
    line = shell.refuses("up", "c", *SMALL, "--storage", many, "--replicas", many)
    assert "'--replicas'" in line and str(MAX_REPLICAS) in line
    assert "not a size" in shell.refuses("up", "c", "--capacity", "lots")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in shell.refuses("up", "c", "--port", taken.getsockname()[1])
    assert not (tmp_path / "c").exists()


def test_a_directory_of_something_else_is_left_alone(shell, tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/token").write_text("mine")
    assert "holds other files" in shell.refuses("up", "c", *SMALL)
    assert "holds no cluster" in shell.refuses("down", "c")
    assert os.listdir(tmp_path / "c") == ["token"]
    (tmp_path / "c" / MARKER).write_text('{"format": 2, "shape": "new"}')
    assert "upgrade emberfs" in shell.refuses("up", "c")


def test_down_takes_no_pid_from_a_file(shell, tmp_path):
    directory = ClusterDirectory(tmp_path / "c")
    directory.create()
    directory.save(Plan(ports=dict.fromkeys(Plan().roles(), 1)))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (directory.path / "supervisor.lock").write_text(str(bystander.pid))
        assert "not running" in shell.ok("down", "c")
    assert bystander.returncode == 0
