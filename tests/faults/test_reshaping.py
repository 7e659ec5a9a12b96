"""One cluster's life, in order, under a load that verifies all that it reads."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

import pytest

from emberfs.proto.manager_pb2 import SERVING, STORAGE
from tests.admin.damage import found, run_fsck, run_scrub
from tests.faults.services import Services
from tests.faults.traffic import Traffic
from tests.support.cluster import wait_until

FILES = {f"/data/{n}": Random(n).randbytes((n % 7 + 1) * 400_000) for n in range(60)}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reshaping")
    flags = ["--heal-after=1s"]
    options = {"managers": 2, "meta": 2, "manager_flags": flags, "alteration": "gated-resync"}
    with Services(directory, **options) as running:
        with running.connect() as fs:
            fs.mkdir("/data")
            fs.write_files(FILES)
        yield running
    shutil.rmtree(directory)


@pytest.fixture(autouse=True)
def under_load(services):
    with Traffic(services, stripe=24) as traffic, services.connect() as early:
        assert early.read_files(list(FILES)) == list(FILES.values())
        yield
        traffic.wait_for_progress()
        assert early.read_files(list(FILES)) == list(FILES.values())
    assert found(run_fsck(services)) == []


def succeed(services, *arguments):
    done = services.run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def at_rest(services):
    return json.loads(succeed(services, "status", "--wait", "--json"))


def assert_even(document, names):
    used = {each["id"]: each["used_bytes"] for each in document["services"] if each["id"] in names}
    assert len(used) == len(names) and max(used.values()) < 1.15 * min(used.values()), used


def disks(*numbers):
    return [f"storage-{number}" for number in numbers]


@contextmanager
def gate_shut(services):
    gate = services.directory / "gate"
    gate.touch()
    try:
        yield
    finally:
        gate.unlink()


@contextmanager
def never_short(services):
    stop = threading.Event()

    def watch():
        while not stop.wait(0.05):
            for chain in services.status().routing.chains:
                assert sum(replica.state == SERVING for replica in chain.replicas) >= 3, chain

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            stop.set()
        watching.result()


def test_a_drain_that_would_leave_too_few_disks_is_refused(services):
    done = services.run("drain", "storage-1")
    assert done.returncode and "3 replicas need 3 storage disks, but 2 would" in done.stderr
    assert not services.service("storage-1").draining


def test_new_disks_take_their_share_across_a_manager_failover(services):
    with gate_shut(services):
        services.start(*disks(4, 5, 6))
        wait_until(lambda: services.status().copying.running, "moves are under way")
        leader = services.leader()
        services.kill(leader)
        wait_until(lambda: services.status().copying.running, "the next leader carries them on")
        services.start(leader)
    document = at_rest(services)
    assert len(document["chains"]) == 48
    assert_even(document, disks(1, 2, 3, 4, 5, 6))


def test_drained_disks_are_emptied_and_no_chain_is_ever_short(services):
    with never_short(services):
        succeed(services, "drain", *disks(1, 2))
        document = at_rest(services)
    assert [services.service(name).used_bytes for name in disks(1, 2)] == [0, 0]
    assert_even(document, disks(3, 4, 5, 6))
    services.kill(*disks(1, 2))
    listed = lambda: [s.name for s in services.status().services if s.role == STORAGE]  # noqa: E731
    wait_until(lambda: listed() == disks(3, 4, 5, 6), "they are no longer listed")


def test_a_dead_disk_is_rebuilt_elsewhere_but_not_while_it_is_held(services):
    succeed(services, "hold", "storage-3", "--for", "1h")
    services.kill("storage-3")
    services.wait_dropped("storage-3")
    # By the time that its successor is up, an unheld disk is long past its delay.
    services.kill(leader := services.leader())
    services.start(leader)
    wait_until(lambda: services.status().copying.settled, "the new leader has planned")
    assert not services.service("storage-3").lost and not services.status().healthy
    succeed(services, "hold", "storage-3", "--release")
    assert_even(at_rest(services), disks(4, 5, 6))
    assert services.service("storage-3").lost
    assert found(run_scrub(services)) == []


def test_an_empty_disk_refills_by_itself_and_status_shows_its_progress(services):
    before = services.service("storage-4")
    services.kill("storage-4")
    services.empty("storage-4")
    with gate_shut(services):
        services.start("storage-4")
        wait_until(
            lambda: services.service("storage-4").incoming_bytes > 0.9 * before.used_bytes,
            "status counts all that it lacks",
        )
        text = succeed(services, "status")
        assert "Degraded" in text and "MiB left" in text and "MiB to come" in text
    assert_even(at_rest(services), disks(4, 5, 6))
    assert services.service("storage-4").incoming_bytes == 0


def test_a_rolling_restart_gives_no_error(services):
    succeed(services, "hold", "--all")
    for name in list(services.processes):
        services.stop(name)
        services.start(name)
        at_rest(services)
    services.wait_healthy()
