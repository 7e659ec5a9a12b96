"""Tells from a token who is calling. A user's token is their identity, signed by the cluster's."""

import base64
import hashlib
import hmac
import re
from dataclasses import dataclass, field
from functools import lru_cache

from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code, Identity

MAX_TOKEN_BYTES = 2048
MAX_GROUPS = 256
"""So that a user's token stays within MAX_TOKEN_BYTES."""
REVOCATION_SECONDS = 5.0
"""How long a service relies on a manager's word that a token is in force."""
USER_PREFIX = "ember-user-1."
WRONG_TOKEN = (
    "refused the token; use the cluster's own, which `emberfs env DIR` prints, "
    "or one from `emberfs token create`"
)
_LOOKALIKE = re.compile(rf"{re.escape(USER_PREFIX)}[\w.-]+|\b[0-9a-f]{{64}}\b(?![/.])")


@dataclass(frozen=True, slots=True)
class User:
    """A caller whose token has the cluster's signature. It may still have been revoked."""

    identity: Identity
    grant_key: bytes = field(repr=False)
    """Signs this token's grants. Every service derives it, and the user cannot."""


def token_is_sendable(token: str) -> bool:
    """A hello has a size limit, and gRPC's headers take only printable ASCII."""
    return len(token) <= MAX_TOKEN_BYTES and token.isascii() and token.isprintable()


def is_users(token: str) -> bool:
    return token.startswith(USER_PREFIX)


def without_tokens(text: str) -> str:
    """For a message that repeats an argument, which may be a token in the wrong place."""
    return _LOOKALIKE.sub("<a token>", text)


def issue(cluster_token: str, identity: Identity) -> str:
    return _signed(cluster_token, USER_PREFIX + _text(identity.SerializeToString()))


def identify(cluster_token: str, offered: str) -> User | None:
    """None for the cluster's own token. Raises RpcError for one that is neither."""
    if cluster_token and token_is_sendable(offered):
        if hmac.compare_digest(cluster_token.encode(), offered.encode()):
            return None
        claim = offered.rpartition(".")[0]
        if is_users(claim) and hmac.compare_digest(_signed(cluster_token, claim), offered):
            raw = base64.urlsafe_b64decode(claim.removeprefix(USER_PREFIX) + "==")
            return User(Identity.FromString(raw), _mac(cluster_token, f"grants of {claim}"))
    raise RpcError(Code.UNAUTHENTICATED, WRONG_TOKEN)


def revoked() -> RpcError:
    return RpcError(
        Code.UNAUTHENTICATED,
        "the token has expired or was revoked; get a new one from `emberfs token create`",
    )


def _signed(cluster_token: str, claim: str) -> str:
    return f"{claim}.{_text(_mac(cluster_token, claim))}"


def _mac(cluster_token: str, text: str) -> bytes:
    return hmac.digest(_signing_key(cluster_token), text.encode(), "sha256")


@lru_cache(maxsize=4)
def _signing_key(cluster_token: str) -> bytes:
    """Frozen: issued tokens depend on it. Slow, since a user can test guesses against theirs."""
    return hashlib.pbkdf2_hmac("sha256", cluster_token.encode(), b"emberfs user tokens", 100_000)


def _text(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")
