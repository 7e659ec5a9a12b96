"""What an operation under a user's token must show, and the grants that it earns.

Inode ids are easy to guess, so naming one proves nothing. An operation that starts from an id shows
a grant for it, and one that relies on an earlier `open` shows that open's grant.
"""

from collections.abc import Sequence
from errno import EACCES, ESTALE
from os import R_OK, X_OK

from emberfs.meta import keys, sessions
from emberfs.meta.access import Access
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Tree
from emberfs.net import grants
from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Grant
from emberfs.proto.meta_pb2 import Caller, Location, Operation, Result
from emberfs.proto.operations import locations

MAX_GRANTS = 4
"""For one location. Any others are ignored."""


class Bearer:
    """The user behind one batch. `session` is known to be theirs, or 0."""

    def __init__(self, user: User, session: int, now_seconds: int) -> None:
        identity = user.identity
        self.access = Access(Caller(uid=identity.uid, gid=identity.gid, groups=identity.groups))
        self._user = user
        self._session = session
        self._now_seconds = now_seconds
        self._shown: Sequence[Grant] = ()

    async def check(self, tree: Tree, operation: Operation, kind: str) -> list[Grant]:
        """Returns the valid grants for the inode that the operation names by id, if it does."""
        held = [await self._reach(tree, at) for at in locations(operation)]
        own = self._shown = [] if operation.at.path else held[0]
        needs_open = kind in ("publish", "widen") or operation.set_attributes.opened
        if needs_open and not _may_write(own, self._session):
            raise Refusal(EACCES, "the file is not open for writing in this session")
        return own

    def has_open(self, number: int, bit: int) -> bool:
        """Whether the operation last checked shows the file opened for R_OK, or for W_OK."""
        held = [grant for grant in self._shown if grant.inode == number]
        return any(g.read for g in held) if bit == R_OK else _may_write(held, self._session)

    async def endorse(
        self, tree: Tree, operation: Operation, held: Sequence[Grant], result: Result
    ) -> None:
        """Gives a grant for each inode of a result, with the rights held or just checked."""
        if result.HasField("inode"):
            # A symbolic link's grant says nothing of what it leads to.
            held = [grant for grant in held if grant.inode == result.inode.id]
            session = self._session or max((grant.session for grant in held), default=0)
            read = operation.open.read or any(grant.read for grant in held)
            write = operation.open.write or _may_write(held, session)
            grant = Grant(inode=result.inode.id, read=read, write=write, session=session)
            if write:
                grant.content.CopyFrom(result.inode.content)
                # The caller will write under the epoch that a truncate under way leads to.
                node = await tree.load(result.inode.id)
                grant.content.epoch += node.record.HasField("truncation")
            elif read:
                grant.content.id = result.inode.content.id
            result.grant = self._sign(grant)
        for entry in result.entries:
            if entry.HasField("inode"):
                entry.grant = self._sign(Grant(inode=entry.id, session=self._session))

    def _sign(self, grant: Grant) -> bytes:
        grant.expires = self._now_seconds + grants.GRANT_SECONDS
        return grants.sign(self._user, grant)

    async def _reach(self, tree: Tree, at: Location) -> list[Grant]:
        if at.base in (0, keys.ROOT) or at.path[:1] == b"/":
            return []
        valid = []
        for signed in at.grants[:MAX_GRANTS]:
            grant = grants.verify(self._user, signed)
            if (
                grant
                and grant.inode == at.base
                and (
                    grant.expires > self._now_seconds
                    or await sessions.live(tree.kv, grant.session, snapshot=True)
                )
            ):
                valid.append(grant)
        if not valid and not self.access.exempt:
            await self._require_open_path(tree, at.base)
        return valid

    async def _require_open_path(self, tree: Tree, number: int) -> None:
        """A directory knows its parent, so one whose grant has lapsed can be reached afresh."""
        node = await tree.find(number)
        if not (node and node.is_directory):
            raise Refusal(ESTALE, "this token holds no grant for the file; open it again by name")
        while node.id != keys.ROOT:
            tree.work += 1
            if not (node := await tree.find(node.inode.parent)):
                raise Refusal(ESTALE)
            self.access.require(node, X_OK)


def _may_write(held: Sequence[Grant], session: int) -> bool:
    return any(grant.write and grant.session == session for grant in held)
