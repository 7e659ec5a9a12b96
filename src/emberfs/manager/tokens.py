"""The record of users' tokens: what is in force, and the edits that add and revoke."""

from collections.abc import Iterable

from emberfs.errors import RpcError
from emberfs.manager.state import Edit, State
from emberfs.net.tokens import MAX_GROUPS
from emberfs.proto.common_pb2 import Code
from emberfs.proto.manager_pb2 import TokenRecord

MAX_TOKENS = 8192
MAX_NAME_BYTES = 255


def in_force(state: State, token: int, now_seconds: int) -> bool:
    record = state.tokens.get(token)
    return record is not None and not 0 < record.expires <= now_seconds


def add(state: State, record: TokenRecord, now_seconds: int) -> Edit:
    """It also forgets those that have expired."""
    name, token = record.name, record.identity.token
    if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise _invalid(f"{name[:300]!r} cannot name a token; use 1 to 255 bytes of printable text")
    if len(record.identity.groups) > MAX_GROUPS:
        raise _invalid(f"a token has at most {MAX_GROUPS} groups; leave some out")
    if state.tokens.get(token, record) != record:
        raise _invalid("another token has this id; try again")
    edit = revoke(state, [each for each in state.tokens if not in_force(state, each, now_seconds)])
    if token not in state.tokens and len(state.tokens) - len(edit.tokens) >= MAX_TOKENS:
        raise _invalid(f"the cluster has its limit of {MAX_TOKENS} tokens; revoke some")
    edit.tokens[token] = record
    return edit


def revoke(state: State, tokens: Iterable[int]) -> Edit:
    return Edit(tokens={token: None for token in tokens if token in state.tokens})


def _invalid(message: str) -> RpcError:
    return RpcError(Code.INVALID, message)
