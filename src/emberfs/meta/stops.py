"""The ways in which an operation stops short.

It raises them only where the namespace is whole: its transaction is shared, and commits anyway.
"""


class Refusal(Exception):
    """The operation fails with this errno."""

    def __init__(self, errno: int, message: str = "") -> None:
        self.errno = errno
        self.message = message


class Postponed(Exception):
    """The operation is to run again, in a new transaction that may write."""


class NeedsTruncation(Postponed):
    """Once this inode's truncation is finished."""

    def __init__(self, inode: int) -> None:
        self.inode = inode


class NeedsChains(Postponed):
    """Once the routing has chains with this many replicas; 0 is the cluster's default."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas


class NeedsNewChains(NeedsChains):
    """Once the manager has been asked to lay them out."""
