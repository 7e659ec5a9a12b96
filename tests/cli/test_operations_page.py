"""Runs the commands of docs/operations.md as they stand."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from tests.support.cluster import LocalCluster

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


@pytest.mark.timeout(600)
def test_the_session_of_the_operations_page_works_and_loses_nothing(tmp_path):
    files = {f"shard-{number}": Random(number).randbytes(300_000) for number in range(30)}
    (tmp_path / "dataset").mkdir()
    for name, data in files.items():
        (tmp_path / "dataset" / name).write_bytes(data)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.M | re.S))
    cluster = LocalCluster(tmp_path / "ember")
    env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (tmp_path / "output").open("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-exo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            assert shell.wait() == 0, (tmp_path / "output").read_text()[-4000:]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            cluster.down()

    with cluster, cluster.connect() as fs:
        assert fs.read_files([f"/dataset/{name}" for name in files]) == list(files.values())
        status = cluster.status()
        assert status["healthy"] and len(status["chains"]) > 24
        cluster.run("fsck")
