"""Keeps users to the sessions that their own token opened."""

from emberfs.errors import RpcError
from emberfs.kv.interface import Store
from emberfs.meta import keys
from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_records_pb2 import SessionRecord

MAX_REMEMBERED = 1 << 16


class Owners:
    def __init__(self, store: Store) -> None:
        self._store = store
        # A session's number is never reused, so what is known stays true.
        self._tokens: dict[int, int] = {}

    async def session_for(self, user: User | None, session: int) -> int:
        """`session` if the caller may use it. Raises if it is another's.

        One that does not exist comes back as 0, which never does: someone may yet get its number.
        """
        if not (user and session):
            return session
        token = self._tokens.get(session)
        if token is None:
            stored = await self._store.transact(lambda kv: kv.get(keys.session(session)))
            if stored is None:
                return 0
            if len(self._tokens) >= MAX_REMEMBERED:
                self._tokens.clear()
            token = self._tokens[session] = SessionRecord.FromString(stored).token
        if token != user.identity.token:
            raise RpcError(Code.FORBIDDEN, f"session {session} was opened with another token")
        return session
