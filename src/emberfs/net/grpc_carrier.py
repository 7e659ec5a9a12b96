"""gRPC as a carrier of the same handlers. The client library must never import this module."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from emberfs.errors import InvariantError, RpcError
from emberfs.net.frames import MAX_MESSAGE_BYTES
from emberfs.net.http import HttpServer
from emberfs.net.rpc import Buffer, Handlers, Reply, Sink
from emberfs.net.server import FrameServer
from emberfs.net.shared_port import Sorter
from emberfs.net.tokens import User, identify
from emberfs.proto.common_pb2 import Code
from emberfs.proto.methods import Method, ReplyT, RequestT
from emberfs.runtime import Listener, Runtime
from emberfs.runtime.tls import Tls

MAX_CALLS = 4096
_CODE_KEY = "emberfs-code"
_BEARER = "Bearer "
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_STATUS = {
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.TIMED_OUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Code.NO_GRANT: grpc.StatusCode.PERMISSION_DENIED,
    Code.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
    Code.NOT_LEADER: grpc.StatusCode.UNAVAILABLE,
    Code.NO_SPACE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.DAMAGED: grpc.StatusCode.DATA_LOSS,
}

_Context = grpc.aio.ServicerContext[bytes, bytes]


async def _abort(context: _Context, code: Code, message: str) -> bytes:
    status = _STATUS.get(code, grpc.StatusCode.FAILED_PRECONDITION)
    await context.abort(status, message, ((_CODE_KEY, Code.Name(code)),))


def _identify(token: str, metadata: Any) -> User | None:
    offered = dict(metadata or ()).get("authorization")
    bearer = isinstance(offered, str) and offered.startswith(_BEARER)
    try:
        return identify(token, str(offered).removeprefix(_BEARER) if bearer else "")
    except RpcError as error:
        raise RpcError(error.code, f"the service {error.message}") from None


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Stands before health and reflection too."""

    def __init__(self, frames: FrameServer) -> None:
        self._frames = frames

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        try:
            if user := _identify(self._frames.token, handler_call_details.invocation_metadata):
                handlers, path = self._frames.handlers, handler_call_details.method
                await handlers.admit(user, next((m for m in handlers if m.path == path), None))
        except RpcError as error:
            refusal = error
        else:
            return await continuation(handler_call_details)

        async def refuse(_: object, context: _Context) -> bytes:
            return await _abort(context, refusal.code, refusal.message)

        return grpc.stream_unary_rpc_method_handler(refuse)


def _grpc_handler(token: str, handlers: Handlers, method: Method[Any, Any]) -> Any:
    async def answer(message: bytes, context: _Context) -> bytes:
        try:
            if method.bulk:
                raise RpcError(Code.INVALID, f"{method.name} moves file data; call it by frames")
            user = _identify(token, context.invocation_metadata())
            return (await handlers.dispatch(user, method.number, message))[0]
        except RpcError as error:
            return await _abort(context, error.code, error.message)
        except DecodeError:
            return await _abort(context, Code.INVALID, "the message is malformed")

    return grpc.unary_unary_rpc_method_handler(answer)


class DualServer:
    """Frames and gRPC on one port, and monitoring's HTTP beside them."""

    def __init__(self, runtime: Runtime, token: str) -> None:
        self.address = ""
        self._runtime = runtime
        self._frames = FrameServer(runtime, token, Handlers())
        self._grpc = grpc.aio.server(
            interceptors=[_TokenCheck(self._frames)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._socket_name = f"emberfs-{runtime.random.getrandbits(128):032x}"
        self._listener: Listener | None = None
        self._http: HttpServer | None = None
        self._serving = False

    def after_small_calls(self, callback: Callable[[], None]) -> None:
        self._frames.on_small_call = callback

    async def listen(self, address: str) -> None:
        self._listener = await self._runtime.network.listen(address, self._accept)
        self.address = self._listener.address

    def _accept(self) -> asyncio.BufferedProtocol:
        frames = self._frames.accept if self._serving else None
        return Sorter(frames, self._http.accept if self._http else None, f"\0{self._socket_name}")

    async def serve(self, handlers: Handlers, http: HttpServer | None = None) -> None:
        self._frames.handlers, self._http = handlers, http
        services = sorted({method.service for method in handlers})
        for service in services:
            table = {
                m.name: _grpc_handler(self._frames.token, handlers, m)
                for m in handlers
                if m.service == service
            }
            generic = grpc.method_handlers_generic_handler(service, table)
            self._grpc.add_generic_rpc_handlers([generic])
        checks = health.aio.HealthServicer()
        for service in services:
            await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._grpc)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        self._grpc.add_insecure_port(f"unix-abstract:{self._socket_name}")
        await self._grpc.start()
        self._serving = True

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        if self._http:
            self._http.close()
        await self._frames.close()
        await self._grpc.stop(None)


class GrpcChannels:
    def __init__(self, token: str, tls: Tls | None = None) -> None:
        """TLS is as the environment says, unless it is given."""
        tls = Tls.from_environment() if tls is None else tls
        self._credentials = (
            grpc.ssl_channel_credentials(tls.authorities().encode()) if tls else None
        )
        self._metadata = (("authorization", _BEARER + token),)
        self._channels: dict[str, grpc.aio.Channel] = {}

    async def call(
        self,
        address: str,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        timeout_seconds: float,
        payload: Sequence[Buffer] = (),
        sink: Sink | None = None,
    ) -> Reply[ReplyT]:
        if method.bulk:
            raise InvariantError(f"{method.name} needs frames")
        if address not in self._channels:
            self._channels[address] = (
                grpc.aio.secure_channel(address, self._credentials, _OPTIONS)
                if self._credentials
                else grpc.aio.insecure_channel(address, _OPTIONS)
            )
        channel = self._channels[address]
        stub: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method.path)
        try:
            reply = await stub(
                request.SerializeToString(), timeout=timeout_seconds, metadata=self._metadata
            )
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # gRPC reports the closing of a channel as a cancellation of its callers.
            raise RpcError(Code.UNAVAILABLE, f"lost the connection to {address}") from None
        except grpc.aio.AioRpcError as error:
            if name := (error.trailing_metadata() or grpc.aio.Metadata()).get(_CODE_KEY):
                code = cast(Code, Code.Value(name))
                raise RpcError(code, error.details() or "") from None
            # A new channel tries again at once, where this one would back off.
            if self._channels.get(address) is channel:
                await self._channels.pop(address).close()
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise RpcError(Code.TIMED_OUT, f"{address} did not answer in time") from None
            raise RpcError(Code.UNAVAILABLE, f"cannot connect to {address}") from None
        return Reply(method.reply.FromString(reply))

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()
