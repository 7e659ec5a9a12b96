"""Both carriers against one real listener."""

import asyncio
import struct

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from emberfs.address import split_address
from emberfs.errors import RpcError, SetupError
from emberfs.net import server, tokens
from emberfs.net.client import FrameChannels
from emberfs.net.frames import Kind, encode
from emberfs.net.grpc_carrier import DualServer, GrpcChannels
from emberfs.net.rpc import Handlers
from emberfs.proto import manager_pb2, meta_pb2, methods, storage_pb2
from emberfs.proto.common_pb2 import Code, Empty, Hello, Identity
from emberfs.runtime import Runtime

TOKEN = "the-token"
HELLO = encode(Kind.HELLO, 0, Hello(token=TOKEN).SerializeToString())[0]


class Echo:
    def __init__(self):
        self.release = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.held_bytes = self.most_held_bytes = 0

    async def routing(self, call):
        if call.request.known_version == 0:
            raise RpcError(Code.NOT_LEADER, "not me")
        return manager_pb2.RoutingReply(routing={"version": call.request.known_version + 1})

    async def never(self, call):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()

    async def write(self, call):
        self.held_bytes += len(call.payload)
        self.most_held_bytes = max(self.most_held_bytes, self.held_bytes)
        await self.release.wait()
        self.held_bytes -= len(call.payload)
        call.reply_payload = [call.payload]
        return storage_pb2.WriteReply()


@pytest.fixture
async def echo():
    echo, handlers, listener = Echo(), Handlers(), DualServer(Runtime(), TOKEN)
    handlers.add(methods.GET_ROUTING, echo.routing)
    handlers.add(methods.GET_STATUS, echo.never)
    handlers.add(methods.WRITE, echo.write)
    await listener.listen("127.0.0.1:0")
    await listener.serve(handlers)
    echo.address = listener.address
    yield echo
    await listener.close()


@pytest.fixture
async def frames():
    channels = FrameChannels(Runtime(), TOKEN)
    yield channels
    await channels.close()


@pytest.fixture(params=["frames", "grpc"])
async def dial(request):
    made = []

    def dial(token=TOKEN):
        made.append(
            GrpcChannels(token) if request.param == "grpc" else FrameChannels(Runtime(), token)
        )
        return made[-1]

    yield dial
    for channels in made:
        await channels.close()


async def ask(channels, address, version=1):
    request = manager_pb2.RoutingRequest(known_version=version)
    reply = await channels.call(address, methods.GET_ROUTING, request, timeout_seconds=60)
    return reply.message.routing.version


async def test_concurrent_calls_get_their_own_replies(echo, dial):
    channels = dial()
    replies = await asyncio.gather(*(ask(channels, echo.address, n) for n in range(1, 200)))
    assert replies == list(range(2, 201))


async def test_more_calls_than_the_server_runs_at_once_all_finish(echo, frames):
    count = 3 * server.MAX_REQUESTS
    assert await asyncio.gather(*(ask(frames, echo.address) for _ in range(count))) == [2] * count


async def test_a_handlers_error_keeps_its_code(echo, dial):
    with pytest.raises(RpcError, match="not me") as caught:
        await ask(dial(), echo.address, 0)
    assert caught.value.code == Code.NOT_LEADER


@pytest.mark.parametrize("token", ["", "wrong", TOKEN + "x"])
async def test_a_wrong_token_is_refused(echo, dial, token):
    with pytest.raises(RpcError, match="refused the token") as caught:
        await ask(dial(token), echo.address)
    assert caught.value.code == Code.UNAUTHENTICATED


async def test_a_deadline_ends_the_call_and_its_handler(echo, dial):
    channels = dial()
    await ask(channels, echo.address)
    with pytest.raises(RpcError) as caught:
        await channels.call(echo.address, methods.GET_STATUS, Empty(), timeout_seconds=1)
    assert caught.value.code == Code.TIMED_OUT
    await echo.cancelled.wait()


def request_claiming(message_bytes, payload_bytes):
    return struct.pack(
        "<2sBBIQIIII", b"EF", 1, Kind.REQUEST, 0, 1, 1, message_bytes, payload_bytes, 0
    )


@pytest.mark.parametrize(
    "sent",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        encode(Kind.REQUEST, 1, b"\x08\x01", method=methods.GET_ROUTING.number, timeout_ms=999)[0],
        encode(Kind.HELLO, 0, b"\xff\xff")[0],
        HELLO + request_claiming(1 << 31, 0),
        HELLO + request_claiming(0, 1 << 31),
        HELLO + request_claiming(0, 0),
        HELLO + encode(Kind.REPLY, 1, b"")[0],
        HELLO
        + encode(Kind.REQUEST, 1, b"\xff", method=methods.GET_ROUTING.number, timeout_ms=999)[0],
    ],
    ids=["http", "no hello", "bad hello", "message", "payload", "checksum", "kind", "protobuf"],
)
async def test_a_bad_frame_closes_its_connection_and_no_other(echo, frames, sent):
    request = storage_pb2.WriteRequest()
    bystander = asyncio.create_task(
        frames.call(echo.address, methods.WRITE, request, timeout_seconds=60, payload=[b"ok"])
    )
    reader, writer = await asyncio.open_connection(*split_address(echo.address))
    writer.write(sent)
    try:
        answer = await asyncio.wait_for(reader.read(), server.HELLO_SECONDS * 0.9)
    except ConnectionResetError:
        answer = b""
    writer.close()
    assert answer in (b"", encode(Kind.HELLO, 0, b"")[0])
    echo.release.set()
    assert (await bystander).payload == b"ok"


async def test_senders_wait_their_turn_rather_than_fill_the_servers_memory(
    echo, frames, monkeypatch
):
    monkeypatch.setattr(server, "MAX_HELD_BYTES", 3 << 20)
    payloads = [bytes([n]) * (1 << 20) for n in range(20)]
    request = storage_pb2.WriteRequest()
    calls = asyncio.gather(
        *(
            frames.call(echo.address, methods.WRITE, request, timeout_seconds=60, payload=[payload])
            for payload in payloads
        )
    )
    while echo.held_bytes < 3 << 20:
        await asyncio.sleep(0.01)
    for _ in range(50):
        assert await ask(frames, echo.address) == 2
    echo.release.set()
    assert [reply.payload for reply in await calls] == payloads
    assert echo.most_held_bytes == 3 << 20


async def test_only_the_clusters_token_forwards_past_a_full_intake(frames, monkeypatch):
    monkeypatch.setattr(server, "MAX_HELD_BYTES", 1 << 20)
    echo, handlers = Echo(), Handlers()
    handlers.add(methods.WRITE, echo.write)
    handlers.add(methods.FORWARD, echo.write)
    listener = server.FrameServer(Runtime(), TOKEN, handlers)
    await listener.listen("127.0.0.1:0")
    user = FrameChannels(Runtime(), tokens.issue(TOKEN, Identity(token=7)))

    def send(channels, method):
        options = {"timeout_seconds": 60, "payload": [bytes(1 << 20)]}
        call = channels.call(listener.address, method, method.request(), **options)
        return asyncio.create_task(call)

    calls = []
    for method in methods.WRITE, methods.FORWARD:
        calls.append(send(frames, method))
        while echo.held_bytes < len(calls) << 20:
            assert not listener.intake._waiting
            await asyncio.sleep(0.01)
    forged = send(user, methods.FORWARD)
    while not listener.intake._waiting:
        assert not forged.done()
        await asyncio.sleep(0.01)
    echo.release.set()
    await asyncio.gather(*calls)
    with pytest.raises(RpcError) as refused:
        await forged
    assert refused.value.code == Code.FORBIDDEN
    await user.close()
    await listener.close()
    assert listener.intake._held_bytes == 0


async def test_grpc_offers_health_and_reflection_only_with_the_token(echo):
    metadata = [("authorization", f"Bearer {TOKEN}")]
    async with grpc.aio.insecure_channel(echo.address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = await check(health_pb2.HealthCheckRequest(), metadata=metadata)
        assert reply.status == reply.SERVING
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await check(health_pb2.HealthCheckRequest())
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED

        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        (answer,) = [each async for each in reflect(iter([question]), metadata=metadata)]
        assert "emberfs.v1.Manager" in {s.name for s in answer.list_services_response.service}


async def test_a_port_in_use_is_named(echo):
    with pytest.raises(SetupError, match=f"port {split_address(echo.address)[1]} .* is in use"):
        await Runtime().network.listen(echo.address, asyncio.BufferedProtocol)


def test_the_method_table_matches_the_proto_files():
    declared = {
        (f"/{service.full_name}/{m.name}", m.input_type.full_name, m.output_type.full_name)
        for module in (manager_pb2, meta_pb2, storage_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for m in service.methods
    }
    assert declared == {
        (m.path, m.request.DESCRIPTOR.full_name, m.reply.DESCRIPTOR.full_name) for m in methods.ALL
    }
    assert len({method.number for method in methods.ALL}) == len(declared)
    assert methods.READ.number == 0x04BDB710


async def test_calls_on_one_connection_each_end_at_their_own_deadline(echo, frames):
    def stuck(seconds):
        call = frames.call(echo.address, methods.GET_STATUS, Empty(), timeout_seconds=seconds)
        return asyncio.create_task(call)

    await ask(frames, echo.address)
    patient, hasty, middling = stuck(600), stuck(0.5), stuck(1)
    await ask(frames, echo.address)  # A connection that stays silent is given up whole.
    for call in hasty, middling:
        with pytest.raises(RpcError, match="did not answer in time"):
            await call
    assert not patient.done()
    patient.cancel()
