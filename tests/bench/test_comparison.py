import mmap
from pathlib import Path

from benchmarks.results import Results
from benchmarks.warm import WarmFiles, proc_bytes
from emberfs.bench.workloads import Measurement


def test_ratios_are_against_the_best_median_of_any_peer_by_any_method():
    results = Results()
    for workload in ("checkpoint_load", "loader_4k"):
        for system, method, rates in (
            ("ours", "own", (390, 400, 900)),
            ("steady", "own", (50, 50, 50)),
            ("steady", "fio", (90, 100, 110)),
            ("spiky", "own", (10, 20, 5000)),
        ):
            for rate in rates:
                results.add(system, Measurement(workload, rate, "units", 1.0, method))
    peers = ["spiky", "steady"]
    goals = results.goals("ours", peers)
    assert "| Dataloader, shuffled 4 KiB samples | steady (fio) | 4.00 | 8 | missed |" in goals
    assert "| Checkpoint: load | steady (fio) | 4.00 | 2 | met |" in goals
    row = "| 400 (390 to 900) | 20 (10 to 5,000) | 100 (90 to 110) | 4.00 |"
    assert row in results.summary(["ours"], peers)
    assert "| steady | own | 50 (50 to 50) |" in results.methods()


def test_warming_locks_a_sparse_files_data_once_and_not_its_holes(tmp_path):
    def locked_bytes():
        return proc_bytes(Path("/proc/self/status"), "VmLck")

    with (tmp_path / "disk").open("wb") as file:
        for offset in (0, 1 << 30):
            file.seek(offset)
            file.write(b"x" * mmap.PAGESIZE)
        file.truncate(1 << 32)
    (tmp_path / "link").hardlink_to(tmp_path / "disk")
    (tmp_path / "empty").touch()
    before = locked_bytes()
    warm = WarmFiles()
    held_bytes = warm.hold([tmp_path])
    assert held_bytes == locked_bytes() - before == 2 * mmap.PAGESIZE
    warm.release()
    assert locked_bytes() == before
