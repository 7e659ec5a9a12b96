import os

import pytest

from emberfs.net.rdma.ports import device_names


@pytest.fixture(autouse=True)
def own_settings(request, monkeypatch):
    if request.node.get_closest_marker("rdma") and "rxe0" not in device_names():
        pytest.skip("it needs Soft-RoCE; run `make test-rdma`")
    for name in [name for name in os.environ if name.startswith("EMBERFS_")]:
        monkeypatch.delenv(name)
