"""What a file may do whose chunks changed between a dump and its load."""

from errno import EIO

from emberfs.meta import keys
from emberfs.meta.stops import NeedsTruncation, Postponed, Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Inode, ScanReply, ScanRequest
from emberfs.proto.meta_records_pb2 import Truncation

DISCARD_PAGE_ROWS = 256

CAUSES = {
    Inode.REMOVED: "it was removed after the backup was made, and its data is gone",
    Inode.CUT: "it was truncated or replaced after the backup was made",
}
KINDS = {Inode.REMOVED: "lost-file", Inode.CUT: "cut-file"}
_REMEDIES = {Inode.REMOVED: "remove it", Inode.CUT: "salvage, overwrite or remove it"}


def require_data(node: Node, *, shrinking: bool) -> None:
    """Whoever shrinks a file that was cut says how much of it they trust."""
    if (loss := node.inode.loss) and not (shrinking and loss == Inode.CUT):
        raise Refusal(EIO, f"{CAUSES[loss]}; {_REMEDIES[loss]}")


def require_no_surplus(tree: Tree, node: Node) -> None:
    """Before it can grow over those bytes. Not sooner, since a later dump may still need them."""
    if node.record.surplus:
        if not tree.writable:
            raise Postponed
        node.record.surplus = False
        node.record.truncation.CopyFrom(Truncation(size=node.inode.size, keep_mtime=True))
        tree.kv.set(keys.truncating(node.id), b"")
        tree.save(node)
        raise NeedsTruncation(node.id)


async def discard_lost(request: ScanRequest, tree: Tree) -> ScanReply:
    """Unlinks the removed files among a page of entries.

    One that was cut stays: its chunks may be the only copy of what was last written to it.
    """
    reply = ScanReply()
    if await tree.kv.get(keys.ANY_LOST) is None:
        return reply
    begin, end = keys.ENTRIES
    rows = await tree.kv.range(max(begin, request.resume), end, limit=DISCARD_PAGE_ROWS)
    nodes = await tree.load_many([keys.unpack_entry(value)[0] for _, value in rows])
    for (key, _), node in zip(rows, nodes, strict=True):
        if (loss := node.inode.loss) == Inode.REMOVED:
            directory, name = keys.first_number(key), keys.name_in(key)
            await tree.unlink(await tree.load(directory), name, node)
            flaw = reply.flaws.add(kind=KINDS[loss], inode=node.id, message=CAUSES[loss])
            flaw.entry.directory, flaw.entry.name = directory, name
    if len(rows) == DISCARD_PAGE_ROWS:
        reply.resume = rows[-1][0] + b"\0"
    return reply
