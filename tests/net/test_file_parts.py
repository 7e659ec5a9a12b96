"""Replies with parts of files, on the loop that the services run on."""

import asyncio
import os
from contextlib import asynccontextmanager

import uvloop

from emberfs.net import server
from emberfs.net.client import FrameChannels
from emberfs.net.rpc import FilePart, Handlers
from emberfs.proto import methods
from emberfs.proto.storage_pb2 import ReadReply, ReadRequest
from emberfs.runtime import Runtime

DATA = os.urandom(12 << 20)


@asynccontextmanager
async def serving(path, replies):
    """Yields a function that asks for one of the replies: lists of bytes, and of file ranges."""
    path.write_bytes(DATA)

    async def answer(call):
        parts = replies[call.request.ranges[0]]
        call.reply_payload = [
            p if isinstance(p, bytes) else FilePart(file.fileno(), *p) for p in parts
        ]
        return ReadReply()

    async def ask(number):
        request = ReadRequest(ranges=bytes([number]))
        reply = await channels.call(listener.address, methods.READ, request, timeout_seconds=60)
        return bytes(reply.payload)

    handlers = Handlers()
    handlers.add(methods.READ, answer, eager=True)
    listener, channels = server.FrameServer(Runtime(), "t", handlers), FrameChannels(Runtime(), "t")
    await listener.listen("127.0.0.1:0")
    ask.listener = listener
    with path.open("rb") as file:
        yield ask
    await channels.close()
    await listener.close()


def test_replies_stay_whole_and_apart_whatever_the_socket_takes(tmp_path):
    replies = [[(5, 1000)], [b"plain"], [b"a", (7, 11 << 20), b"b", (0, 9)], [DATA, (3, 70_000)]]
    expected = [
        b"".join(p if isinstance(p, bytes) else DATA[p[0] : sum(p)] for p in parts)
        for parts in replies
    ]

    async def main():
        async with serving(tmp_path / "file", replies) as ask:
            for order in [0], [2], [3], [1, 0, 1], [0, 2, 0, 3, 1, 2]:
                assert await asyncio.gather(*map(ask, order)) == [expected[n] for n in order]

    uvloop.run(main())


def test_a_file_that_ends_early_does_not_break_the_stream(tmp_path):
    async def main():
        async with serving(tmp_path / "file", [[(len(DATA) - 3, 10), b"next"]]) as ask:
            assert await ask(0) == DATA[-3:] + bytes(7) + b"next"

    uvloop.run(main())


def test_a_caller_that_leaves_in_mid_reply_leaves_no_descriptor_behind(tmp_path):
    async def main():
        async with serving(tmp_path / "file", [[(0, len(DATA))] * 3]) as ask:
            asking = asyncio.create_task(ask(0))
            while not (senders := [c._direct for c in ask.listener.connections if c._direct]):
                await asyncio.sleep(0)
            watched = senders[0]._watched
            os.fstat(watched)
            asking.cancel()
        await asyncio.sleep(0)
        assert not os.path.exists(f"/proc/self/fd/{watched}")

    uvloop.run(main())
