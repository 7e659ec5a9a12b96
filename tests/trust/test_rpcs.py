"""Every RPC that proto/ declares, on both carriers of real services."""

import base64
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from emberfs.chains.revocations import Revocations
from emberfs.errors import RpcError
from emberfs.net import tokens as token_format
from emberfs.net.frames import Kind, encode
from emberfs.net.grpc_carrier import DualServer
from emberfs.net.rpc import Handlers
from emberfs.proto import manager_pb2, meta_pb2, methods, storage_pb2
from emberfs.proto.common_pb2 import Code, Identity
from emberfs.runtime import Runtime

DECLARED = [
    f"/{service.full_name}/{method.name}"
    for module in (manager_pb2, meta_pb2, storage_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
# Written out, so that opening a further method to users is a decision made twice.
OPEN_TO_USERS = {"GetRouting", "GetStatus", "GetSpace", "OpenSession", "Identify"}
CHECKED_FOR_USERS = {"Execute", "RenewSession", "CloseSession", "WatchLocks"}
NEED_GRANTS = {"Read", "ListChunks", "Write"}


def every_call(addresses):
    by_path = {method.path: method for method in methods.ALL}
    assert sorted(by_path) == sorted(DECLARED)
    for method in map(by_path.get, DECLARED):
        address = addresses[method.service.rpartition(".")[2].lower()]
        for carrier in ["frames"] if method.bulk else ["frames", "grpc"]:
            yield method, carrier, address


async def code_of(channels, address, method, request=None):
    try:
        await channels.call(address, method, request or method.request(), timeout_seconds=60)
    except RpcError as error:
        return error.code
    return Code.OK


async def codes_for(token, addresses, dial):
    channels = {carrier: dial(token, carrier) for carrier in ("frames", "grpc")}
    return {
        (method.name, carrier): await code_of(channels[carrier], address, method)
        for method, carrier, address in every_call(addresses)
    }


def promoted(token):
    """The same signature under a claim to be root."""
    _, claim, signature = token.split(".")
    identity = Identity.FromString(base64.urlsafe_b64decode(claim + "=="))
    identity.uid = 0
    claim = base64.urlsafe_b64encode(identity.SerializeToString()).decode().rstrip("=")
    return f"{token_format.USER_PREFIX}{claim}.{signature}"


@pytest.mark.parametrize("kind", ["none", "wrong", "altered", "foreign", "never issued"])
async def test_every_rpc_refuses_a_token_that_is_not_valid(kind, cluster, tokens, addresses, dial):
    alice = token_format.identify(cluster.token, tokens.alice).identity
    token = {
        "none": "",
        "wrong": cluster.token[:-1],
        "altered": promoted(tokens.alice),
        "foreign": token_format.issue("another cluster's token", alice),
        "never issued": token_format.issue(cluster.token, Identity(token=7)),
    }[kind]
    codes = await codes_for(token, addresses, dial)
    assert codes == dict.fromkeys(codes, Code.UNAUTHENTICATED)


async def test_every_rpc_refuses_a_revoked_token_on_an_old_connection(cluster, addresses, dial):
    token = cluster.run("token", "create", "leaver", "--uid", 1003).stdout.strip()
    channels = {carrier: dial(token, carrier) for carrier in ("frames", "grpc")}

    def same(_, carrier):
        return channels[carrier]

    assert Code.UNAUTHENTICATED not in (await codes_for(token, addresses, same)).values()
    cluster.run("token", "revoke", "leaver")
    codes = await codes_for(token, addresses, same)
    assert codes == dict.fromkeys(codes, Code.UNAUTHENTICATED)
    async with grpc.aio.insecure_channel(
        addresses["meta"], [("grpc.enable_http_proxy", 0)]
    ) as line:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await health_pb2_grpc.HealthStub(line).Check(
                health_pb2.HealthCheckRequest(), metadata=[("authorization", f"Bearer {token}")]
            )
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_every_rpc_refuses_a_user_beyond_their_rights(cluster, tokens, addresses, dial):
    sessions = {}
    for owner in cluster.token, tokens.alice:
        request = meta_pb2.OpenSessionRequest()
        reply = await dial(owner).call(
            addresses["meta"], methods.OPEN_SESSION, request, timeout_seconds=60
        )
        sessions[owner] = reply.message.session
    ungranted = {
        "Read": storage_pb2.ReadRequest(ranges=(2).to_bytes(32, "little")),
        "ListChunks": storage_pb2.ListRequest(),
        "Write": storage_pb2.WriteRequest(writes=[{"content": 2}]),
    }
    for method, carrier, address in every_call(addresses):
        bob, name = dial(tokens.bob, carrier), method.name
        if name in OPEN_TO_USERS:
            assert await code_of(bob, address, method) == Code.OK, name
        elif name in NEED_GRANTS:
            assert await code_of(bob, address, method, ungranted[name]) == Code.NO_GRANT, name
        elif name in CHECKED_FOR_USERS:
            for session in sessions.values():
                request = method.request(session=session)
                assert await code_of(bob, address, method, request) == Code.FORBIDDEN, name
        else:
            assert await code_of(bob, address, method) == Code.FORBIDDEN, name
    for owner, session in sessions.items():
        for method in methods.RENEW_SESSION, methods.CLOSE_SESSION:
            request = method.request(session=session)
            assert await code_of(dial(owner), addresses["meta"], method, request) == Code.OK


def test_no_rpc_is_answered_without_a_hello(addresses):
    for method, _, address in every_call(addresses):
        host, port = address.rsplit(":", 1)
        with socket.create_connection((host, int(port)), timeout=60) as connection:
            connection.sendall(encode(Kind.REQUEST, 1, b"", (), method.number, 1000)[0])
            try:
                answer = connection.recv(100)
            except ConnectionResetError:
                answer = b""
        assert answer == b"", method.name


@pytest.mark.parametrize("carrier", ["frames", "grpc"])
async def test_only_renewals_are_served_while_no_manager_vouches(carrier, dial):
    class Silent:
        async def call(self, *_, **__):
            raise RpcError(Code.UNAVAILABLE, "it is down")

    async def lease(_):
        return meta_pb2.SessionLease()

    handlers = Handlers(Revocations(Runtime(), Silent()).admit)
    handlers.add(methods.OPEN_SESSION, lease)
    handlers.add(methods.RENEW_SESSION, lease)
    server = DualServer(Runtime(), "secret")
    await server.listen("127.0.0.1:0")
    await server.serve(handlers)
    try:
        user = dial(token_format.issue("secret", Identity(token=7)), carrier)
        assert await code_of(user, server.address, methods.OPEN_SESSION) == Code.UNAVAILABLE
        assert await code_of(user, server.address, methods.RENEW_SESSION) == Code.OK
    finally:
        await server.close()
