"""Asks the managers whether the users' tokens that a service meets are still in force."""

import asyncio
from typing import Any

from emberfs.chains.managers import Managers
from emberfs.errors import RpcError
from emberfs.net.tokens import REVOCATION_SECONDS, User, revoked
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import TokenIds
from emberfs.proto.methods import CHECK_TOKENS, RENEW_SESSION, Method
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Tasks

_REFRESH_SECONDS = 2.0
"""An answer of this age is renewed in the background, so that a busy user never waits for one."""
_ASK_SECONDS = 1.0


class Revocations:
    def __init__(self, runtime: Runtime, managers: Managers) -> None:
        self._now = runtime.clock.monotonic
        self._managers = managers
        self._answers: dict[int, tuple[bool, float]] = {}
        self._wanted: set[int] = set()
        self._asking: asyncio.Task[RpcError | None] | None = None
        self._tasks = Tasks()

    async def admit(self, user: User, method: Method[Any, Any] | None) -> None:
        token = user.identity.token
        while True:
            in_force, asked_at = self._answers.get(token, (True, float("-inf")))
            age_seconds = self._now() - asked_at
            if age_seconds >= _REFRESH_SECONDS:
                self._wanted.add(token)
                self._asking = self._asking or self._tasks.spawn(self._ask())
            if age_seconds < REVOCATION_SECONDS or not self._asking:
                break
            if error := await asyncio.shield(self._asking):
                if method is RENEW_SESSION:
                    break  # An outage of the managers must not cost anyone their session.
                raise RpcError(Code.UNAVAILABLE, f"no manager can vouch for the token: {error}")
        if not in_force:
            raise revoked()

    async def _ask(self) -> RpcError | None:
        wanted, self._wanted = self._wanted, set()
        # Timed from the send, not the reply: a revocation may come between the two.
        asked_at = self._now()
        try:
            reply = await self._managers.call(
                CHECK_TOKENS, TokenIds(ids=wanted), timeout_seconds=_ASK_SECONDS, patient=True
            )
        except RpcError as error:
            return error
        finally:
            self._asking = None
        oldest, in_force = asked_at - REVOCATION_SECONDS, set(reply.ids)
        self._answers = {key: each for key, each in self._answers.items() if each[1] > oldest}
        self._answers |= {token: (token in in_force, asked_at) for token in wanted}
        return None
