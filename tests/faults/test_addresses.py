"""Storage services come back under other addresses, with the disks that they had."""

import shutil
from random import Random

import pytest

from tests.admin.damage import found, run_fsck
from tests.faults.services import Loopback, Services
from tests.support.cluster import wait_until

FILE_BYTES = 4 << 20


class Moving(Loopback):
    def __init__(self):
        super().__init__()
        self.places = {}

    def host(self, name):
        return super().host(self.places.get(name, name))


@pytest.fixture
def services(tmp_path):
    # Nobody is dropped while it restarts, so no new version of a chain spreads the news.
    with Services(tmp_path / "cluster", lease_seconds=40, network=Moving()) as running:
        yield running
    shutil.rmtree(running.directory)


def disks(services):
    return {s.name: (s.disk, s.address) for s in services.status().services if s.disk}


def test_disks_that_all_move_keep_their_identity_and_their_data(services):
    data, names = Random(0).randbytes(FILE_BYTES), services.of("storage")
    with services.connect() as fs:
        fs.write_files({"/data": data})
        before = disks(services)
        # All at once, so that none can be refilled from another.
        services.kill(*names)
        services.network.places = {name: f"new-{name}" for name in names}
        services.start(*names)
        services.wait_healthy()

        after = disks(services)
        assert after.keys() == before.keys()
        for name in names:
            assert after[name][0] == before[name][0] and after[name][1] != before[name][1]
        assert fs.read_files(["/data"]) == [data]
        fs.write_files({"/later": data[::-1]})
    with services.connect() as fs:
        assert fs.read_files(["/data", "/later"]) == [data, data[::-1]]
    assert [services.service(name).resynced_bytes for name in names] == [0, 0, 0]
    assert found(run_fsck(services)) == []


def test_a_disk_at_the_address_of_another_is_not_taken_for_it(services):
    with services.connect() as fs:
        fs.set_layout("/", stripe=1)
        fs.write_files({"/data": b"old"})
        [(_, middle, tail)] = services.chains_of(fs.stat("/data").st_ino).values()
    services.kill(middle, tail)
    services.network.places = {tail: middle, middle: tail}
    services.start(tail)
    wait_until(lambda: services.service(tail).pid == services.processes[tail].pid, "it is back")

    # The head's way to the middle now leads to the tail. The middle still counts as serving.
    with (
        pytest.raises(TimeoutError),
        services.connect(timeout=2) as fs,
        fs.open("/data", "r+b") as file,
    ):
        file.write(b"new")

    services.start(middle)
    services.wait_healthy()
    with services.connect() as fs:
        with fs.open("/data", "r+b") as file:
            file.write(b"end")
        assert fs.read_files(["/data"]) == [b"end"]
    assert found(run_fsck(services)) == []
