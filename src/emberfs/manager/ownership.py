"""Keeps managers to their own cluster's store, in a database that other clusters can reach."""

import hashlib

from emberfs.errors import RpcError, SetupError
from emberfs.kv.interface import Transaction
from emberfs.manager.settings import ManagerSettings
from emberfs.manager.state import read_cluster
from emberfs.proto.common_pb2 import Code


def digest_token(token: str) -> bytes:
    """It is stored, so it must never change. Slow, since whoever reads the database sees it."""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"emberfs cluster token", 100_000)


class Ownership:
    def __init__(self, settings: ManagerSettings) -> None:
        self._settings = settings
        self._cluster_id = ""

    def keep_to(self, cluster_id: str) -> None:
        self._cluster_id = cluster_id

    async def check(self, txn: Transaction) -> None:
        """A wrong store is a SetupError at first, and later an outage like any other."""
        stored = await read_cluster(txn)
        found = f"holds cluster {stored.id}" if stored.id else "is empty"
        if self._cluster_id:
            if stored.id != self._cluster_id:
                message = f"the managers' store held cluster {self._cluster_id}, and now {found}"
                raise RpcError(Code.UNAVAILABLE, message)
        elif wanted := self._settings.cluster_id:
            if stored.id != wanted:
                raise SetupError(
                    f"the managers' store should hold cluster {wanted}, but {found}; "
                    "name the engine that has it, or restore it there"
                )
        elif stored.token_digest and stored.token_digest != self._settings.token_digest:
            raise SetupError(
                "the engine already holds a cluster with another token; add ?prefix=NAME to the "
                "engine's URL to make a second, or to change that one's token pass "
                f"`serve manager --cluster-id {stored.id}`"
            )
        self.keep_to(stored.id)
