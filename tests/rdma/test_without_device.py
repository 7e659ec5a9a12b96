"""Settings, detection, and hosts that have no RDMA."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from emberfs import aio
from emberfs.errors import SetupError
from emberfs.net.client import FrameChannels
from emberfs.net.rdma import device, ports
from emberfs.net.rdma.host import Host
from emberfs.net.rdma.settings import Mode, Settings
from emberfs.runtime import Runtime
from tests.rdma.rig import MIB, Rig, pattern
from tests.rdma.sysfs import LINK_LOCAL, UNUSED, add_port

ABSENT_DEVICE = {"EMBERFS_TRANSPORT": "rdma", "EMBERFS_RDMA_DEVICE": "absent0"}


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "DEVICES", tmp_path)
    return tmp_path


def test_settings_take_any_letter_case(monkeypatch, sysfs):
    add_port(sysfs, "mlx5_0")
    add_port(sysfs, "mlx5_1", 2)
    for name, value in {"TRANSPORT": " RdMa", "RDMA_DEVICE": "MLX5_1", "RDMA_GID": "0"}.items():
        monkeypatch.setenv(f"EMBERFS_{name}", value)
    settings = Settings.from_environment()
    assert (settings.mode, str(ports.find_port(settings))) == (Mode.RDMA, "mlx5_1 port 2 GID 0")


@pytest.mark.parametrize(
    ("name", "value"),
    [("TRANSPORT", "udp"), ("RDMA_PORT", "0"), ("RDMA_PORT", "²"), ("RDMA_GID", "-1")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"EMBERFS_{name}", value)
    with pytest.raises(SetupError, match=f"EMBERFS_{name}"):
        FrameChannels(Runtime(), "token")


def test_detection_takes_an_active_port_and_its_most_routable_gid(sysfs):
    add_port(sysfs, "a_iwarp", kind="4: RNIC")
    add_port(sysfs, "mlx5_0", state="1: DOWN")
    add_port(sysfs, "mlx5_1")
    add_port(sysfs, "mlx5_2")
    assert str(ports.find_port(Settings())) == "mlx5_1 port 1 GID 3"
    add_port(sysfs, "mlx5_3", layer="InfiniBand", gids=[(LINK_LOCAL, "IB/RoCE v1"), (UNUSED, "")])
    assert str(ports.find_port(Settings())) == "mlx5_3 port 1 GID 0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings(device="mlx4_0"), "no RDMA device 'mlx4_0'; set .* to one of down, efa, up"),
        (Settings(device="down"), "port 1 of down is not active but DOWN; check"),
        (Settings(device="efa"), "neither an InfiniBand nor a RoCE device; use"),
        (Settings(port=2), "has no port 2; set"),
        (Settings(gid_index=4), "has no GID 4; set"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(sysfs, settings, message):
    add_port(sysfs, "up")
    add_port(sysfs, "down", state="1: DOWN")
    add_port(sysfs, "efa", kind="7: unspecified")
    with pytest.raises(SetupError, match=message):
        ports.find_port(settings)


def test_a_simulated_network_never_looks_for_a_device(monkeypatch, sysfs):
    add_port(sysfs, "mlx5_0")
    assert Host(Runtime()).worth_trying
    monkeypatch.setenv("EMBERFS_TRANSPORT", "rdma")
    assert not Host(Runtime(network=object())).worth_trying


async def test_a_device_that_cannot_be_opened_leaves_auto_on_tcp(sysfs):
    add_port(sysfs, "absent0")
    async with Rig("auto") as rig:
        channels = rig.dial("auto")
        assert await rig.read(channels, MIB) == pattern(MIB)
        assert rig.caller(channels).refusal


def test_an_unusable_card_is_not_searched_for_by_every_connection(monkeypatch, sysfs):
    add_port(sysfs, "absent0")
    monkeypatch.setattr(device, "find_port", search := mock.Mock(wraps=ports.find_port))
    monkeypatch.setattr("emberfs.net.rdma.host.time", clock := mock.Mock())
    host, causes = Host(Runtime()), set()
    for now, searches in (0, 1), (1, 1), (60, 2), (61, 2):
        clock.monotonic.return_value = now
        with pytest.raises(SetupError) as failed:
            host.device()
        causes.add(str(failed.value))
        assert (search.call_count, len(causes)) == (searches, 1)


@pytest.mark.parametrize("command", ["ls /", "serve storage --listen 127.0.0.1:0 --data-dir disk"])
def test_rdma_without_its_device_fails_in_one_line(cluster, tmp_path, command):
    done = subprocess.run(
        [sys.executable, "-m", "emberfs", *command.split()],
        env=cluster.env | ABSENT_DEVICE,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: this host has no RDMA device") and "; " in line


def test_without_a_device_a_buffer_registers_and_nothing_loads_pyverbs(cluster, tmp_path):
    program = f"""
import pathlib, sys, emberfs
from emberfs.net.rdma import ports
ports.DEVICES = pathlib.Path({str(tmp_path)!r})
buffer = bytearray(1 << 20)
with emberfs.connect() as fs:
    fs.write_files({{"/registered": b"x" * len(buffer)}})
    with fs.register_buffer(buffer):
        fs.readinto_ranges(buffer, ["/registered"], [0], len(buffer))
print(set(buffer), "pyverbs" in sys.modules)
buffer.clear()
"""
    done = subprocess.run([sys.executable, "-c", program], env=cluster.env, capture_output=True)
    assert (done.stdout, done.stderr) == (b"{120} False\n", b"")


async def test_only_writable_memory_can_be_registered(cluster):
    async with await aio.connect(cluster.url, token=cluster.token) as fs:
        async with fs.register_buffer(bytearray()):
            pass
        with pytest.raises(TypeError, match="read-only"):
            async with fs.register_buffer(b"constant"):
                pass


def test_status_names_the_transports(cluster):
    command = [sys.executable, "-m", "emberfs", "status"]
    env = cluster.env | {"EMBERFS_TRANSPORT": "tcp"}
    document = json.loads(subprocess.check_output([*command, "--json"], env=env))
    storage = [each for each in document["services"] if each["role"] == "storage"]
    assert document["client"]["storage"] == {each["id"]: "tcp" for each in storage}
    assert all((each["transport"] == "rdma") == bool(each["rdma_port"]) for each in storage)
    assert b"This client's transport: tcp" in subprocess.check_output(command, env=env)
