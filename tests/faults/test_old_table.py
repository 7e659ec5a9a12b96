"""The managers' store is copied back by hand, from before replicas moved."""

import shutil

from tests.admin.damage import found, run_fsck
from tests.faults.services import Services
from tests.support.cluster import wait_until


def test_the_disks_correct_an_old_chain_table(tmp_path):
    files = {f"/{number}": bytes([number]) * 5000 for number in range(48)}
    with Services(tmp_path, lease_seconds=2) as services:
        store = services.data_dir("manager-1")
        services.kill("manager-1")
        shutil.copytree(store, tmp_path / "backup")
        services.start("manager-1", "storage-4", "storage-5", "storage-6")
        services.wait_healthy()
        with services.connect() as fs:
            fs.write_files(files)
        assert services.run("drain", "storage-1", "storage-2").returncode == 0
        assert services.run("status", "--wait").returncode == 0

        services.kill(*services.processes)
        shutil.rmtree(store)
        shutil.copytree(tmp_path / "backup", store)
        # Under the old table these three would serve everything, two of them from nothing.
        services.start("manager-1", "meta-1", "storage-1", "storage-2", "storage-3")
        wait_until(lambda: "recover" in services.status().hindrance, "it waits for the others")
        assert not services.status().writable
        services.start("storage-4", "storage-5", "storage-6")
        services.wait_healthy()
        with services.connect() as fs:
            assert fs.read_files(list(files)) == list(files.values())
        assert services.run("status", "--wait").returncode == 0
        assert found(run_fsck(services)) == []
