"""What client and meta must agree on about an Operation."""

from emberfs.proto.meta_pb2 import Location, Operation

_READS = frozenset({None, "stat", "list", "get_xattr", "list_xattrs", "test_lock", "count_inodes"})


def mutates(operation: Operation) -> bool:
    """Whether it needs a session and a request id."""
    kind = operation.WhichOneof("kind")
    if kind == "open":
        return operation.open.create or operation.open.truncate
    return kind not in _READS


def locations(operation: Operation) -> tuple[Location, ...]:
    """Every place that it names; `at` comes first."""
    if operation.HasField("link"):
        return operation.at, operation.link.source
    if operation.HasField("rename"):
        return operation.at, operation.rename.to
    return (operation.at,)
