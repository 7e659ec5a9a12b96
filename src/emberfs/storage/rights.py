"""A user's token reaches only the chunks for which it shows a grant."""

from collections.abc import Iterable

import numpy as np

from emberfs.chunk import KEY, RANGE, chain_of
from emberfs.errors import RpcError
from emberfs.net import grants
from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Code, Grant
from emberfs.proto.storage_pb2 import ChunkWrite, ListRequest, ReadRequest, WriteRequest
from emberfs.runtime import Clock
from emberfs.storage.requests import require

MAX_GRANTS = 4096
_CONTENT_PREFIX_BYTES = KEY.size - 8


def check_read(user: User, request: ReadRequest, clock: Clock) -> None:
    require(len(request.ranges) % RANGE.itemsize == 0, "ranges are whole")
    wanted = np.frombuffer(request.ranges, RANGE)["content"].tolist()
    readable = {grant.content.id for grant in _valid(user, request.grants, clock) if grant.read}
    _require_granted(readable.issuperset(wanted))


def check_list(user: User, request: ListRequest, clock: Clock) -> None:
    """Finding holes serves both readers and writers, within one file."""
    begin, end = request.begin, request.end
    _require_granted(
        len(begin) == len(end) == KEY.size
        and begin[:_CONTENT_PREFIX_BYTES] == end[:_CONTENT_PREFIX_BYTES]
        and any(
            (grant.read or grant.write) and grant.content.id == KEY.unpack(begin)[1]
            for grant in _valid(user, request.grants, clock)
        )
    )


def check_write(user: User, request: WriteRequest, clock: Clock) -> None:
    writable = {g.content.id: g for g in _valid(user, request.grants, clock) if g.write}
    for write in request.writes:
        grant = writable.get(write.content)
        _require_granted(grant is not None and _covers(grant, request.chain, write))


def _covers(grant: Grant, chain: int, write: ChunkWrite) -> bool:
    """Anything else could slip past the fence, or be missed by a truncate or the collector."""
    content = grant.content
    return (
        write.session == grant.session
        and write.epoch <= content.epoch
        and (content.wide or not write.index)
        and bool(content.chains)
        and chain_of(content, write.index) == chain
        and all(span.offset + span.length <= content.chunk_bytes for span in write.spans)
    )


def _valid(user: User, offered: Iterable[bytes], clock: Clock) -> list[Grant]:
    offered = list(offered)
    require(len(offered) <= MAX_GRANTS, f"a request shows at most {MAX_GRANTS} grants")
    now_seconds = clock.wall_ns() // 10**9
    found = (grants.verify(user, signed) for signed in offered)
    return [grant for grant in found if grant and grant.expires > now_seconds]


def _require_granted(condition: bool) -> None:
    if not condition:
        raise RpcError(
            Code.NO_GRANT,
            "storage saw no valid grant for the file; open it again, and check that the "
            "clocks of the meta and storage hosts agree",
        )
