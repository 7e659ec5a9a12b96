"""Errors that cross package boundaries."""

from emberfs.proto.common_pb2 import Code


class SetupError(Exception):
    """Something that the user can mend. The message is one line: the cause, then the remedy."""


class InvariantError(Exception):
    """emberfs itself is wrong. Raised rather than asserted, so that `python -O` keeps it."""


class RpcError(Exception):
    """A call failed as a whole."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later or elsewhere."""
        return self.code in _TRANSIENT


class StaleEpochError(RpcError):
    """These contents were truncated since the caller last asked meta."""

    def __init__(self, contents: frozenset[int]) -> None:
        super().__init__(Code.STALE_EPOCH, "the file was truncated meanwhile")
        self.contents = contents


_TRANSIENT = frozenset({Code.UNAVAILABLE, Code.TIMED_OUT, Code.NOT_LEADER, Code.STALE_ROUTING})
