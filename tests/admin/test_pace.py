import asyncio
from types import SimpleNamespace

import pytest

from emberfs.runtime import Runtime
from emberfs.storage import scrub
from emberfs.storage.node import Node
from emberfs.storage.replica import Replica
from tests.support.engine import open_chunks


class PassEndedError(Exception):
    pass


async def test_the_background_scrub_rests_in_proportion_to_what_it_reads(tmp_path, monkeypatch):
    chunk_bytes, chains = 1 << 20, range(1, 5)
    rests = []

    async def rest(seconds):
        if seconds == scrub.BETWEEN_PASSES_SECONDS:
            raise PassEndedError
        rests.append(seconds)

    async with open_chunks(tmp_path) as chunks:
        node = Node(Runtime(), chunks.engine, channels=None)
        replicas = {chain: Replica(node, chain) for chain in chains}
        for chain, replica in replicas.items():
            await chunks.write(chain, 0, b"x" * chunk_bytes)
            replica.serving = True
        monkeypatch.setattr(scrub, "asyncio", SimpleNamespace(**{**vars(asyncio), "sleep": rest}))
        with pytest.raises(PassEndedError):
            await scrub.Scrubber(node, replicas).run()
    each = pytest.approx(chunk_bytes / scrub.MIN_BYTES_PER_SECOND, rel=0.01)
    assert rests == [scrub.FIRST_PASS_SECONDS, *[each] * len(chains)]
