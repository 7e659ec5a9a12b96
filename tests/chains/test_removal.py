import os
import uuid

import pytest

from emberfs.address import parse_cluster_url
from emberfs.client.core import Core
from emberfs.errors import StaleEpochError
from emberfs.proto.meta_pb2 import Caller, Location
from emberfs.runtime import Runtime


async def test_a_late_write_does_not_bring_back_a_removed_chunk(cluster):
    core = Core(Runtime(), parse_cluster_url(cluster.url), cluster.token, 90)
    try:
        at = Location(path=uuid.uuid4().hex.encode())
        file = await core.open(Caller(), at, os.O_RDWR | os.O_CREAT)
        chunks, content, session = core.context.chunks, file.inode.content, file.shared.session.id
        await chunks.write(session, content, 0, [(0, b"data")])
        await chunks.remove([content])
        with pytest.raises(StaleEpochError):
            await chunks.write(session, content, 0, [(0, b"data")])
    finally:
        await core.close()
