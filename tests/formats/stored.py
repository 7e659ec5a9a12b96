import subprocess
from pathlib import Path

import emberfs
from tests.formats import contents
from tests.support.cluster import LocalCluster

FORMAT_1 = Path(__file__).parent / "format-1"


def unpack(directory):
    """The stored cluster, not yet started."""
    directory.mkdir()
    subprocess.run(["tar", "-xJf", FORMAT_1 / "cluster.tar.xz", "-C", directory], check=True)
    return LocalCluster(directory)


def verify(cluster):
    token = (cluster.directory / "user-token").read_text().strip()
    with cluster.connect() as fs, emberfs.connect(cluster.url, token=token) as as_user:
        contents.verify(fs, as_user)
