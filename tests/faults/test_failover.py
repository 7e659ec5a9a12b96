"""Processes are lost under default settings. Each test leaves the cluster healthy."""

import shutil
from random import Random

import pytest

from tests.admin.damage import found, run_fsck, run_scrub
from tests.faults.services import PORT, Services
from tests.faults.traffic import Traffic, overwrite_a_hundredth
from tests.support.cluster import wait_until

FILE_BYTES = 32 << 20


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("failover")
    with Services(directory, managers=2, meta=2) as running:
        yield running
    shutil.rmtree(directory)


@pytest.fixture
def fs(services):
    with services.connect() as client:
        yield client
    services.wait_healthy()
    assert found(run_fsck(services)) == []


@pytest.fixture
def data(fs):
    written = bytearray(Random(0).randbytes(FILE_BYTES))
    fs.write_files({"/data": written})
    return written


def test_losing_a_head_middle_and_tail_gives_no_error_and_an_empty_disk_refills(services, fs, data):
    with Traffic(services, stripe=24) as traffic:
        victim = next(
            name
            for name in services.of("storage")
            if {chain.index(name) for chain in traffic.chains} == {0, 1, 2}
        )
        before = services.service(victim)
        services.kill(victim)
        traffic.wait_for_progress()
        services.empty(victim)
        services.start(victim)
        services.wait_healthy()
        traffic.wait_for_progress()
    assert services.service(victim).disk != before.disk
    wait_until(lambda: services.service(victim).resynced_bytes >= FILE_BYTES, "status shows it")
    assert found(run_scrub(services)) == []


def test_a_replica_under_a_new_address_copies_only_what_it_missed(services, fs, data):
    before = services.service("storage-1")
    services.kill("storage-1")
    services.wait_dropped("storage-1")
    missed_bytes = overwrite_a_hundredth(fs, "/data", data)
    services.start("storage-1", port=PORT + 1)
    services.wait_healthy()

    def has_served_reads():
        assert fs.read_files(["/data"]) == [data]
        return services.service("storage-1").read_bytes

    wait_until(has_served_reads, "a client from before has found the new address")
    after = services.service("storage-1")
    assert after.disk == before.disk and after.address != before.address
    assert missed_bytes <= after.resynced_bytes <= 1.2 * missed_bytes


def test_losing_the_leading_manager_and_each_meta_server_gives_no_error(services, fs):
    with Traffic(services, stripe=4) as traffic:
        leader, chains = services.leader(), services.chains()
        services.kill(leader)
        # Each client keeps to one of them.
        for name in services.of("meta"):
            services.kill(name)
            traffic.wait_for_progress()
            services.start(name)
            services.wait_healthy()
        assert services.leader() != leader
        services.start(leader)
        traffic.wait_for_progress()
    assert services.chains() == chains


def test_what_was_acknowledged_survives_the_loss_of_every_process_at_once(services, fs, data):
    with Traffic(services, stripe=8) as traffic:
        services.kill(*services.names)
        services.start(*services.names)
        traffic.wait_for_progress()
    assert fs.read_files(["/data"]) == [data]
