import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import PurePosixPath

import pytest

from tests.support.cluster import LocalCluster


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def other(cluster):
    """A second client, which sees only what has reached the cluster."""
    with cluster.connect() as client:
        yield client


@pytest.fixture
def home(fs):
    """A directory with small chunks, so that little data crosses many of them."""
    path = PurePosixPath("/", f"client-{uuid.uuid4().hex}")
    fs.mkdir(path)
    fs.set_layout(path, chunk_bytes=64 << 10)
    yield path
    if not fs.closed:
        fs.rmtree(path)


@pytest.fixture
def python(cluster, home, tmp_path):
    """Runs a script that has `emberfs` and `HOME`, and finds the cluster in its environment."""

    def run(source, *arguments, quiet=True):
        script = tmp_path / "script.py"
        script.write_text(f"import emberfs\nHOME = {os.fspath(home)!r}\n{textwrap.dedent(source)}")
        command = [sys.executable, script, *arguments]
        done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0 and not (quiet and done.stderr), done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def fragile(tmp_path_factory):
    """A cluster whose services a test may pause."""
    directory = tmp_path_factory.mktemp("fragile") / "cluster"
    with LocalCluster(
        directory, "--storage", 1, "--replicas", 1, "--capacity", "128MiB"
    ) as cluster:
        yield cluster
