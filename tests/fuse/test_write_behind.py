"""Orders of events in the mount's client that a kernel brings about only now and then."""

import asyncio
import errno
import os
import uuid
from contextlib import suppress

import pytest

from emberfs.address import parse_cluster_url
from emberfs.client.core import WRITE_BUDGET_BYTES, Core
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Caller, Location
from emberfs.runtime import Runtime


@pytest.fixture
async def core(cluster):
    core = Core(Runtime(), parse_cluster_url(cluster.url), cluster.token, 90)
    yield core
    with suppress(OSError):
        await core.close()


@pytest.fixture
def at():
    return Location(path=uuid.uuid4().hex.encode())


@pytest.fixture
async def writer(core, at):
    return await core.open(Caller(), at, os.O_RDWR | os.O_CREAT)


@pytest.fixture
def first_chunk(core, monkeypatch):
    """The answer to a write of a file's first chunk, which the test gives."""
    answer, write = asyncio.Future(), core.context.chunks.write

    def held(session, content, index, spans):
        return write(session, content, index, spans) if index else answer

    monkeypatch.setattr(core.context.chunks, "write", held)
    yield answer
    answer.cancel()


async def lose_a_write(writer, first_chunk):
    await writer.write(0, b"lost")
    first_chunk.set_exception(RpcError(Code.NO_SPACE, "full"))
    await writer.shared.sync()


async def test_a_close_waits_for_a_write_that_waits_for_room(core, at, writer):
    await core.context.write_budget.take(WRITE_BUDGET_BYTES)
    writing = asyncio.create_task(writer.write(0, b"its program was killed"))
    closing = asyncio.create_task(writer.close())
    await asyncio.sleep(0)
    core.context.write_budget.give(WRITE_BUDGET_BYTES)
    await asyncio.gather(writing, closing)
    assert core.context.write_budget.used_bytes == 0
    assert (await core.stat(Caller(), at)).size == 22


async def test_linking_a_file_does_not_publish_past_a_write_in_flight(
    core, at, writer, first_chunk
):
    chunk_bytes = writer.inode.content.chunk_bytes
    await writer.write(0, b"x" * (chunk_bytes + 1))
    await writer.shared.pipeline.settle(chunk_bytes, chunk_bytes + 1)
    assert (await core.link(Caller(), at, Location(path=at.path + b"2"))).size == chunk_bytes + 1
    await writer.shared.pipeline.publish()
    assert (await writer.shared.record.refresh()).size == 0


@pytest.mark.parametrize("opened", ["before", "after"])
async def test_a_sync_through_another_handle_reports_a_lost_write(
    core, at, writer, first_chunk, opened
):
    if opened == "after":
        await lose_a_write(writer, first_chunk)
    reader = await core.open(Caller(), at, os.O_RDONLY)
    if opened == "before":
        await lose_a_write(writer, first_chunk)
    for handle in (reader, writer):
        with pytest.raises(OSError) as caught:
            await handle.sync()
        assert caught.value.errno == errno.ENOSPC
        await handle.sync()


async def test_a_loss_that_was_reported_is_not_charged_to_a_later_open(
    core, at, writer, first_chunk
):
    await lose_a_write(writer, first_chunk)
    with pytest.raises(OSError):
        await writer.flush()
    await (await core.open(Caller(), at, os.O_RDWR)).sync()
    await core.close()


async def test_ending_reports_an_earlier_loss_that_nobody_heard_of(core, writer, first_chunk):
    await lose_a_write(writer, first_chunk)
    with pytest.raises(OSError, match="could not be written"):
        await core.close()
