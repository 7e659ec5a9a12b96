"""Meta with the real manager and chains behind it."""

import os
import signal

from tests.support.cluster import LocalCluster, wait_until


def used_bytes(cluster):
    return sum(service["used_bytes"] for service in cluster.services("storage"))


def test_a_truncate_cuts_the_chunks_and_a_removal_returns_the_space(tmp_path):
    data = os.urandom(3_000_000)
    with LocalCluster(tmp_path / "cluster", "--meta", 2) as cluster, cluster.connect() as fs:
        empty = used_bytes(cluster)
        fs.makedirs("/tree/inner")
        fs.write_files({"/tree/inner/big": data, **{f"/tree/{n}": b"small" for n in range(300)}})
        fs.truncate("/tree/inner/big", 1_500_000)
        fs.truncate("/tree/inner/big", len(data))
        with fs.open("/tree/inner/big", "rb") as held:
            wait_until(lambda: used_bytes(cluster) > empty + 4_500_000, "the space is reported")
            fs.rmtree("/tree")
            os.kill(cluster.services("meta")[0]["pid"], signal.SIGKILL)
            # The 300 small files take a block on each of three replicas.
            wait_until(lambda: used_bytes(cluster) < empty + 5_000_000, "the unheld files are gone")
            assert held.read() == data[:1_500_000] + bytes(1_500_000)
        wait_until(lambda: used_bytes(cluster) == empty, "all the space is back")
