"""Changing a file's size. Shrinking is an intent, then a cut on the chains, then a finish.

Until the finish the old size and epoch stay visible. So nobody writes under the new epoch before
every chain has it, and a second cut, from any server and however late, removes nothing new.
"""

from emberfs.chunk import whole_blocks
from emberfs.meta import keys
from emberfs.meta.context import Context
from emberfs.meta.stops import NeedsTruncation
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Inode, Operation
from emberfs.proto.meta_records_pb2 import ResultRecord, Truncation


def require_none(node: Node) -> None:
    if node.record.HasField("truncation"):
        raise NeedsTruncation(node.id)


def resize(context: Context, tree: Tree, operation: Operation, node: Node, size: int) -> None:
    """For a touched file that has no truncation."""
    inode = node.inode
    if context.access.uid:
        inode.mode = context.access.without_privileges(node)
    # A large file whose first write failed is empty, though its later chunks hold data.
    if size < inode.size or (size == inode.size == 0 and inode.content.wide) or inode.loss:
        intent = Truncation(size=size, session=context.session, request_id=operation.request_id)
        node.record.truncation.CopyFrom(intent)
        tree.kv.set(keys.truncating(node.id), b"")
        return
    if size > inode.size:
        inode.stored_bytes = min(inode.stored_bytes, whole_blocks(inode.size))
        inode.size = size
        inode.data_version += 1
    tree.stamp(inode.mtime)


def is_begun_by(node: Node, session: int, request_id: int) -> bool:
    intent = node.record.truncation
    return intent.session == session and intent.request_id == request_id


async def finish(number: int, epoch: int, tree: Tree) -> None:
    """For when every chain has cut the content under this epoch."""
    node = await tree.find(number)
    if not node or node.inode.content.epoch >= epoch:
        return
    inode, intent = node.inode, node.record.truncation
    await tree.touch(node)
    if not intent.keep_mtime:
        tree.stamp(inode.mtime)
    inode.size = intent.size
    inode.stored_bytes = min(inode.stored_bytes, whole_blocks(inode.size))
    inode.content.epoch = epoch
    if inode.loss == Inode.CUT:
        inode.loss = Inode.NONE
    inode.data_version += 1
    key = keys.result(intent.session, intent.request_id)
    if (stored := await tree.kv.get(key)) is not None:
        record = ResultRecord.FromString(stored)
        record.truncating = False
        record.result.inode.CopyFrom(inode)
        tree.kv.set(key, record.SerializeToString())
    node.record.ClearField("truncation")
    tree.kv.clear(keys.truncating(number))
    tree.work += 4
