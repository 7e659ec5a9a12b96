"""Lookups of single names. Walks of paths mostly ask for the same directories."""

import errno
from collections.abc import Callable
from dataclasses import dataclass

from emberfs.client.failures import failure, os_error
from emberfs.client.meta_servers import MetaServers
from emberfs.client.session import Session, Sessions
from emberfs.errors import RpcError
from emberfs.proto.meta_pb2 import Batch, Inode
from emberfs.proto.methods import EXECUTE
from emberfs.runtime import Clock
from emberfs.runtime.convoy import Convoy

MAX_REQUEST_NAMES = 128


@dataclass(slots=True)
class Sighting:
    """What a lookup found, and when, as the collector counts time."""

    inode: Inode
    session: Session | None
    round: int


Outcome = Sighting | OSError | None
"""None: there is no such name."""
Done = Callable[[Outcome], object]
_Request = dict[tuple[int, bytes], list[Done]]


class Lookups:
    def __init__(
        self, clock: Clock, servers: MetaServers, sessions: Sessions, timeout_seconds: float
    ) -> None:
        self._now = clock.monotonic
        self._servers = servers
        self._sessions = sessions
        self._timeout_seconds = timeout_seconds
        self._convoy: Convoy[tuple[int, int], _Request] = Convoy(self._send)

    def find(self, uid: int, gid: int, parent: int, name: bytes, done: Done) -> None:
        """For a caller whose permissions the kernel has checked. Calls `done` once, later."""
        # Only a request that has yet to leave is shared: an earlier one may have missed a change
        # that was complete before this call began.
        filling, caller = self._convoy.filling, (uid, gid)
        request = filling.get(caller)
        if request is None:
            request = filling[caller] = {}
        request.setdefault((parent, name), []).append(done)
        self._convoy.joined(caller, len(request) >= MAX_REQUEST_NAMES)

    def close(self) -> None:
        self._convoy.close()

    async def _send(self, caller: tuple[int, int], request: _Request) -> None:
        batch = Batch()
        who, add = batch.caller, batch.operations.add
        (who.uid, who.gid), who.checked = caller, True
        for parent, name in request:
            operation = add()
            at = operation.at
            at.base, at.path = parent, name
            operation.stat.SetInParent()
        session = self._sessions.latest
        known_round = session.round if session else 0
        waiting = iter(request.values())
        error = None
        try:
            reply = await self._servers.call(EXECUTE, batch, self._now() + self._timeout_seconds)
            for result, callers in zip(reply.results, waiting, strict=False):
                outcome: Outcome = None
                if not (number := result.errno):
                    outcome = Sighting(result.inode, session, known_round)
                elif number != errno.ENOENT:
                    outcome = failure(number, result.message)
                for done in callers:
                    done(outcome)
        except RpcError as cause:
            error = os_error(cause)
        finally:
            for callers in waiting:
                for done in callers:
                    done(error or failure(errno.ENOTCONN, "the client is closed"))
