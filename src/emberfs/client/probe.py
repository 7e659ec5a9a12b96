"""The first contact with a cluster, which fails fast where later calls would keep trying."""

import errno
from collections.abc import Sequence

from emberfs.address import SCHEME
from emberfs.client.failures import NotRunningError, TokenError
from emberfs.errors import RpcError
from emberfs.net.rpc import Channels
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.methods import GET_SPACE
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Backoff
from emberfs.runtime.tls import CA_VARIABLE

ANSWER_SECONDS = 5.0
PATIENCE_SECONDS = 1.0
"""Long enough for a manager that is just restarting."""


async def probe(
    runtime: Runtime, channels: Channels, addresses: Sequence[str], timeout_seconds: float
) -> None:
    url = SCHEME + ",".join(addresses)
    deadline = runtime.clock.monotonic() + min(PATIENCE_SECONDS, timeout_seconds)
    attempt_seconds = min(max(ANSWER_SECONDS / len(addresses), 2.0), timeout_seconds)
    backoff = Backoff(runtime.random)
    while True:
        for address in addresses:
            try:
                await channels.call(address, GET_SPACE, Empty(), timeout_seconds=attempt_seconds)
            except RpcError as error:
                if error.code == Code.UNAUTHENTICATED:
                    raise TokenError(errno.EACCES, error.message) from None
                if error.code != Code.NOT_LEADER:
                    cause = error.message
                    continue
            return
        if runtime.clock.monotonic() >= deadline:
            raise NotRunningError(
                errno.ECONNREFUSED, _explain(url, cause, runtime.network.encrypted)
            )
        await backoff.pause()


def _explain(url: str, cause: str, encrypted: bool) -> str:
    if encrypted and ("TLS" in cause or "certificate" in cause):
        return f"{cause}; check {CA_VARIABLE}, and that the certificate names this host"
    if not encrypted and "lost the connection" in cause:
        return f"{url} hangs up; if the cluster uses TLS, name its authority in {CA_VARIABLE}"
    return (
        f"no cluster is running at {url} ({cause}); "
        "start it with `emberfs up DIR`, or check the address"
    )
