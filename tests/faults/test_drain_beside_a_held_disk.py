"""Moves that wait for a disk under maintenance."""

from emberfs.proto.manager_pb2 import SERVING
from tests.faults.services import Services
from tests.support.cluster import wait_until


def test_they_hold_up_no_other_copy_and_end_when_that_disk_is_drained_too(tmp_path):
    def every_chain_has_three_serving():
        chains = services.chains()
        return all(sum(r.state == SERVING for r in chain.replicas) >= 3 for chain in chains)

    with Services(tmp_path, lease_seconds=2) as services:
        assert services.run("hold", "storage-1").returncode == 0
        services.kill("storage-1")
        services.wait_dropped("storage-1")
        services.start("storage-4", "storage-5")
        services.service("storage-4"), services.service("storage-5")
        assert services.run("drain", "storage-2", "--detach").returncode == 0
        wait_until(every_chain_has_three_serving, "all 24 are copied, though no move can end")
        done = services.run("drain", "storage-1", "storage-2")
        assert done.returncode == 0, done.stderr
        assert {len(chain.replicas) for chain in services.chains()} == {3}
