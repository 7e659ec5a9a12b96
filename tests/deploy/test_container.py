"""The programs in deploy/container, outside a container."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from emberfs.address import split_address
from tests.faults.services import ROOT
from tests.support.cluster import LocalCluster
from tests.trust.test_tls import make_certificates


def run(program, *arguments, **variables):
    command = [sys.executable, ROOT / "deploy/container" / program, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.fixture
def volumes(tmp_path):
    if os.geteuid():
        pytest.skip("optional: only root can give files to the containers' users")
    for name in ("token", "engine", "database"):
        (tmp_path / name).mkdir()
    return tmp_path


def contents(volumes):
    return {path: path.read_text() for path in volumes.glob("*/*")}


def test_secrets_are_made_once_and_only_their_user_reads_them(volumes):
    first = run("emberfs-init", "postgresql", volumes)
    assert first.returncode == 0
    made = contents(volumes)
    token, password = made[volumes / "token/token"], made[volumes / "engine/password"]
    assert len(token) == len(password) == 65 and token != password
    assert made[volumes / "engine/pgpass"].endswith(f":{password}")
    assert {path.stat().st_mode & 0o077 for path in made} == {0}
    assert run("emberfs-init", "postgresql", volumes).returncode == 0
    assert contents(volumes) == made


def test_a_first_start_that_was_cut_short_is_finished_with_the_same_password(volumes):
    run("emberfs-init", "postgresql", volumes)
    pgpass = (volumes / "engine/pgpass").read_text()
    (volumes / "token/token").unlink()
    (volumes / "engine/pgpass").rename(volumes / "engine/pgpass.new")
    assert run("emberfs-init", "postgresql", volumes).returncode == 0
    assert (volumes / "engine/pgpass").read_text() == pgpass
    assert (volumes / "token/token").exists()


def test_the_other_database_is_refused(volumes):
    run("emberfs-init", "postgresql", volumes)
    made = contents(volumes)
    done = run("emberfs-init", "foundationdb", volumes)
    assert done.returncode == 1 and "EMBERFS_DATABASE=postgresql" in done.stderr
    assert contents(volumes) == made


def test_a_lost_database_is_not_replaced_by_an_empty_one(volumes):
    run("emberfs-init", "foundationdb", volumes)
    shutil.rmtree(volumes / "database")
    (volumes / "database").mkdir()
    done = run("emberfs-init", "foundationdb", volumes)
    assert done.returncode == 1 and "restore that volume" in done.stderr
    assert list((volumes / "database").iterdir()) == []


def test_every_service_passes_the_health_check(cluster):
    for service in cluster.status()["services"]:
        assert run("emberfs-alive", split_address(service["address"])[1]).returncode == 0


def test_a_service_with_tls_passes_the_health_check(tmp_path):
    tls = make_certificates(tmp_path)
    flags = ["--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key]
    with LocalCluster(tmp_path / "cluster", "--storage=1", "--replicas=1", *flags) as secured:
        port = secured.url.rpartition(":")[2]
        assert run("emberfs-alive", port, EMBERFS_TLS_CERT=tls.cert).returncode == 0


def test_a_port_that_is_closed_or_only_accepts_fails_the_health_check():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "refused" in run("emberfs-alive", silent.getsockname()[1]).stderr
        # As the kernel does for a service that hangs.
        silent.listen()
        done = run("emberfs-alive", silent.getsockname()[1])
    assert done.returncode == 1 and "timed out" in done.stderr


def test_the_image_that_is_given_the_secrets_is_never_pulled():
    lines = [line.strip() for line in (ROOT / "compose.yaml").read_text().splitlines()]
    lines = [line for line in lines if not line.startswith("#")]
    following = {lines[at + 1] for at, line in enumerate(lines) if "${EMBERFS_IMAGE" in line}
    assert following == {"pull_policy: never"}
