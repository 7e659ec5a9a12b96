"""Each of doctor's findings about a cluster, provoked on real processes."""

import asyncio
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from emberfs.client.core import Core
from emberfs.proto import methods
from emberfs.proto.meta_pb2 import Caller, MakeProbe, Operation
from emberfs.proto.storage_pb2 import ListRequest
from emberfs.runtime import Runtime
from emberfs.storage.local_disk import IDLE_SECONDS
from tests.admin.damage import editing, found, run_fsck
from tests.admin.doctoring import await_finding, examine, failures
from tests.faults.network import why_not
from tests.faults.services import PORT, ROOT, Services
from tests.support.cluster import wait_until


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    directory = tmp_path_factory.mktemp("doctor")
    # With so long a lease, the cluster goes on looking healthy whatever is done to it.
    with Services(directory, lease_seconds=60, capacity="64MiB") as services:
        yield services
    shutil.rmtree(directory)


@pytest.fixture
def services(running):
    yield running
    running.wait_healthy()


@pytest.fixture
def watchful(tmp_path):
    """Its manager soon hears of what happens to a disk."""
    with Services(tmp_path / "cluster", lease_seconds=2, capacity="32MiB") as services:
        yield services
    shutil.rmtree(services.directory)


@contextmanager
def restarted(services, name, *flags, **options):
    def restart(*extra, **options):
        services.kill(name)
        services.start(name, flags=extra, **options)
        wait_until(lambda: services.service(name).pid == services.processes[name].pid, "it is up")

    restart(*flags, **options)
    try:
        yield
    finally:
        restart()


@contextmanager
def stalled(services, name):
    """The disk's thread stops when it next empties its journal, which one chunk brings about."""
    with services.connect() as fs:
        index = services.data_dir(name) / "index"
        with fs.open("/stall", "wb") as file, editing(index, subdir=False):
            file.pwrite(b"x", 0)
            wait_until(lambda: chunks(services), "the chunk is written")
            time.sleep(5 * IDLE_SECONDS)
            yield
        fs.remove("/stall")


def chunks(services):
    async def count(cluster):
        await cluster.look()
        total = 0
        for chain, route in cluster.table.routes.items():
            request = ListRequest(chain=chain, with_pending=True)
            reply = await cluster.ask_replica(chain, route.serving[0], methods.LIST_CHUNKS, request)
            total += len(reply.chunks)
        return total

    return services.ask(count)


def make_probe(services, token, chains):
    async def run():
        core = Core(Runtime(), services.addresses, token, 30)
        try:
            await core.execute(Caller(), Operation(make_probe=MakeProbe(chains=chains)))
        finally:
            await core.close()

    asyncio.run(run())


def test_a_sound_cluster_passes_and_its_namespace_is_untouched(services):
    with services.connect() as fs:
        before = fs.stat("/")
    done = services.run("doctor", "--json", "--timeout=30")
    assert (done.returncode, done.stderr) == (0, "")
    findings = {each["check"]: each["detail"] for each in json.loads(done.stdout)["findings"]}
    count = len(services.chains())
    assert findings["writes"] == (
        f"wrote through {count} chains, and read it back from {3 * count} replicas"
    )
    assert found(run_fsck(services)) == []
    with services.connect() as fs:
        assert fs.stat("/") == before


def test_a_wrong_token_or_address_is_named(services):
    (line,) = examine(services, token="wrong")
    assert line.startswith("failed token") and "refused the token" in line
    nowhere = f"{services.network.host('nobody')}:{PORT}"
    done = services.run("doctor", f"--cluster=ember://{nowhere}", "--timeout=0.2")
    assert done.returncode == 1 and nowhere in done.stderr and done.stderr.count("\n") == 1


def test_a_users_token_reaches_the_services_and_is_told_what_was_left_out(services):
    token = services.run("token", "create", "alice", "--uid=1000").stdout.strip()
    lines = examine(services, token=token)
    assert not failures(lines) and "ok storage: 3 storage services reached" in lines
    assert lines[-1].startswith("warning writes: left out")
    with pytest.raises(PermissionError):
        make_probe(services, token, [1])


@pytest.mark.parametrize("chains", [[], [10**6], [1] * 1025])
def test_a_probe_that_could_not_be_freed_is_refused(services, chains):
    with pytest.raises(OSError) as caught:
        make_probe(services, services.token, chains)
    assert caught.value.errno == errno.EINVAL


def test_a_disk_that_stalls_is_named(services):
    with editing(services.data_dir("storage-2") / "index", subdir=False):
        await_finding(services, "failed writes", "writes do not finish on storage-2")


def test_a_metadata_engine_that_takes_no_writes_is_named(services):
    with editing(services.data_dir("meta-1")):
        await_finding(services, "failed writes: no file can be made")


def test_a_paused_meta_server_is_named(services):
    services.signal("meta-1", signal.SIGSTOP)
    try:
        await_finding(services, "failed meta: meta-1 at", "cannot be reached", seconds=0.5)
    finally:
        services.signal("meta-1", signal.SIGCONT)


def test_disks_that_fill_up_are_named(watchful):
    services = watchful
    with services.connect() as fs:
        fs.write_files({"/most": b"x" * (29 << 20)})
        await_finding(services, "warning space: nearly full: storage-1 (9", seconds=30)
        for size in 1 << 20, 64 << 10, 4096:
            with suppress(OSError):
                for number in range(1000):
                    fs.write_files({f"/rest-{size}-{number}": b"x" * size})
        await_finding(services, "failed writes", "no space on storage-", seconds=30)
        await_finding(services, "failed space: full: storage-", seconds=30)


def test_an_advertised_address_that_leads_nowhere_is_named(services):
    nowhere = f"{services.network.host('nobody')}:{PORT}"
    with restarted(services, "storage-3", f"--advertise={nowhere}"):
        done = services.run("doctor", "--timeout=1")
        assert done.returncode == 1 and done.stderr.count("\n") == 1
        await_finding(services, f"failed storage: storage-3 at {nowhere} cannot be reached")


def test_an_advertised_address_of_another_service_is_named(services):
    taken = services.service("storage-1").address
    with restarted(services, "storage-3", f"--advertise={taken}"):
        await_finding(services, f"failed storage: storage-3 at {taken}", "that is storage-1")


def test_a_replica_that_returns_other_bytes_is_named(services):
    with restarted(services, "storage-3", alteration="garbled-reads"):
        await_finding(services, "failed reads", "storage-3", "the bytes that were", seconds=30)


def test_replicas_that_share_one_of_several_hosts_are_named(services):
    host = services.network.host("storage-1")
    with restarted(services, "storage-3", f"--host={host}"):
        await_finding(services, "warning placement: replicas share a host", host, seconds=30)


def test_disks_that_are_down_and_chains_without_a_quorum_are_named(watchful):
    watchful.kill("storage-1")
    lines = await_finding(watchful, "warning chains: too few replicas", "without storage-1")
    assert any(line.startswith("failed disks: down: storage-1 at") for line in lines)
    assert watchful.run("hold", "storage-1").returncode == 0
    await_finding(watchful, "warning disks: down, and held for maintenance: storage-1")
    assert watchful.run("hold", "storage-1", "--release").returncode == 0
    watchful.kill("manager-1")
    watchful.start("manager-1", flags=["--heal-after=1s"])
    await_finding(watchful, "failed disks: lost", "storage-1")
    await_finding(watchful, "warning moves", "no other running disk")
    watchful.kill("storage-2")
    await_finding(watchful, "failed chains: no quorum", "without storage-1, storage-2")


def test_a_doctor_that_is_killed_leaves_nothing(services):
    with restarted(services, "meta-1", "--session-seconds=2"):
        wait_until(lambda: not chunks(services), "earlier probes are freed")
        # The stalled disk keeps it from finishing.
        with stalled(services, "storage-2"):
            command = [sys.executable, "-m", "emberfs", "doctor", "--timeout=600"]
            with subprocess.Popen(command, env=services._env) as doctor:
                try:
                    wait_until(lambda: chunks(services) > 1, "it has written")
                finally:
                    doctor.kill()
        wait_until(lambda: not chunks(services), "the probes are freed")
        report = run_fsck(services)
        assert found(report) == [] and report.checked["entries"] == 0


def test_a_broken_hop_and_a_loopback_address_among_hosts_are_named(tmp_path):
    if reason := why_not():
        pytest.skip(f"optional: {reason}" if os.geteuid() else reason)
    command = [sys.executable, "-m", "tests.admin.partitioned", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
