"""Finding the cluster."""

import socket
import subprocess
import sys

import pytest

import emberfs
from emberfs.address import parse_cluster_url
from emberfs.errors import SetupError
from tests.client.checks import raises


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch, tmp_path):
    monkeypatch.delenv("EMBERFS_CLUSTER", raising=False)
    monkeypatch.delenv("EMBERFS_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_the_running_local_cluster_is_the_default(cluster, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", cluster.env["XDG_STATE_HOME"])
    with emberfs.connect() as fs:
        assert fs.url == cluster.url and fs.isdir("/")


def test_a_missing_cluster_or_wrong_token_gets_one_line(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"ember://127.0.0.1:{unused.getsockname()[1]}"
        errors = [
            raises(ConnectionRefusedError, emberfs.connect),
            raises(ConnectionRefusedError, emberfs.connect, url, token="t", timeout=0.2),
            raises(PermissionError, emberfs.connect, cluster.url),
            raises(PermissionError, emberfs.connect, cluster.url, token="wrong"),
            raises(PermissionError, emberfs.connect, cluster.url, token="\udcff"),
            raises(PermissionError, emberfs.connect, cluster.url, token="x" * 5000),
        ]
    for caught in errors:
        assert "\n" not in str(caught.value) and "`emberfs " in str(caught.value)


def test_bad_arguments_are_value_errors(cluster):
    raises(ValueError, emberfs.connect, "localhost:7400").match("write ember://")
    for timeout in (0, -1, float("inf"), float("nan")):
        raises(ValueError, cluster.connect, timeout=timeout)


def test_only_names_and_bracketed_ipv6_addresses_are_hosts():
    hosts = ("node_1.rack-2.:1", "10.0.0.1:65535", "[::1]:3", "[fe80::1%eth0]:4")
    assert parse_cluster_url(f"ember://{','.join(hosts)}/") == hosts
    for address in ("::1", "[]:1", "a..b:1", "a b:1", "me:word@a:1", f"{'a' * 64}:1", "a:65536"):
        raises(SetupError, parse_cluster_url, f"ember://{address}")


def test_importing_is_cheap_and_using_needs_no_grpc(cluster):
    source = """
import sys, threading, emberfs
assert not {"numpy", "asyncio", "google.protobuf"} & set(sys.modules)
from emberfs import *
assert threading.active_count() == 1
connect().listdir("/")
assert "grpc" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source], env=cluster.env, check=True, timeout=120)


@pytest.mark.parametrize("transport", ["rdma", "pigeon"])
def test_a_transport_that_cannot_be_had_is_an_os_error(cluster, monkeypatch, transport):
    monkeypatch.setenv("EMBERFS_TRANSPORT", transport)
    monkeypatch.setenv("EMBERFS_RDMA_DEVICE", "absent0")
    with pytest.raises(OSError, match="; "):
        cluster.connect()
