import asyncio
import errno
import os
import uuid

import pytest

from emberfs.address import parse_cluster_url
from emberfs.client.core import Core
from emberfs.proto.meta_pb2 import Caller, Location
from emberfs.runtime import Runtime


async def test_the_chunks_of_a_large_write_share_one_timeout(cluster, monkeypatch):
    core = Core(Runtime(), parse_cluster_url(cluster.url), cluster.token, 90)
    submit, attempts = core.context.batcher.submit, []

    async def time_out(session, caller, operation):
        if not operation.HasField("widen"):
            return await submit(session, caller, operation)
        attempts.append(operation)
        await asyncio.sleep(0)
        raise OSError(errno.ETIMEDOUT, "no answer")

    try:
        at = Location(path=uuid.uuid4().hex.encode())
        handle = await core.open(Caller(), at, os.O_WRONLY | os.O_CREAT)
        monkeypatch.setattr(core.context.batcher, "submit", time_out)
        await handle.write(0, bytes(8 << 20))
        with pytest.raises(TimeoutError):
            await handle.close()
        assert len(attempts) == 1
    finally:
        await core.close()
