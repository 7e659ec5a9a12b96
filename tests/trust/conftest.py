import os
import uuid
from types import SimpleNamespace

import pytest

from emberfs.net.client import FrameChannels
from emberfs.net.grpc_carrier import GrpcChannels
from emberfs.runtime import Runtime


@pytest.fixture(scope="session")
def tokens(cluster):
    def create(name, *flags):
        return cluster.run("token", "create", name, *flags).stdout.strip()

    return SimpleNamespace(
        alice=create("alice", "--uid", 1001, "--groups", "3000"), bob=create("bob", "--uid", 1002)
    )


@pytest.fixture(scope="session")
def addresses(cluster):
    return {service["role"]: service["address"] for service in cluster.status()["services"]}


@pytest.fixture
def home(cluster):
    """A directory in which everyone may create, as in /tmp."""
    path = f"/trust-{uuid.uuid4().hex}"
    with cluster.connect() as fs:
        fs.mkdir(path)
        fs.chmod(path, 0o1777)
    umask = os.umask(0o022)
    yield path
    os.umask(umask)


@pytest.fixture
async def dial():
    made = []

    def dial(token, carrier="frames"):
        made.append(GrpcChannels(token) if carrier == "grpc" else FrameChannels(Runtime(), token))
        return made[-1]

    yield dial
    for channels in made:
        await channels.close()
