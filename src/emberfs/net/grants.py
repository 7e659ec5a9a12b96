"""Grants as they travel: a Grant's bytes, then a signature that binds them to one user's token."""

import hashlib
import hmac

from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Grant

GRANT_SECONDS = 3600
"""Long beside any skew between the clocks of meta and storage. Keeping a file open lasts longer."""
_SIGNATURE_BYTES = 16


def sign(user: User, grant: Grant) -> bytes:
    body = grant.SerializeToString()
    return body + _signature(user, body)


def verify(user: User, signed: bytes) -> Grant | None:
    """None unless meta issued it to this very token. It may have expired."""
    body, signature = signed[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
    return (
        Grant.FromString(body) if hmac.compare_digest(_signature(user, body), signature) else None
    )


def peek(signed: bytes) -> Grant:
    """For its holder, who cannot verify it."""
    return Grant.FromString(signed[:-_SIGNATURE_BYTES])


def _signature(user: User, body: bytes) -> bytes:
    return hashlib.blake2b(body, key=user.grant_key, digest_size=_SIGNATURE_BYTES).digest()
