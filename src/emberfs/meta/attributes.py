"""SetAttributes, SetLayout, Publish and Widen."""

import stat
from errno import EFBIG, EINVAL, EISDIR, ENOTDIR, EOPNOTSUPP, EPERM
from os import W_OK

from emberfs import chunk
from emberfs.meta import restored, truncation
from emberfs.meta.access import Access
from emberfs.meta.context import Context
from emberfs.meta.stops import NeedsNewChains, Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Inode, Layout, Operation, Publish, Result, SetAttributes

_UNCHANGED_ID = 0xFFFFFFFF
"""chown's -1."""


async def set_attributes(context: Context, tree: Tree, operation: Operation) -> Result:
    request, access = operation.set_attributes, context.access
    node = await context.walk(tree).node(operation.at, follow=request.follow)
    resizing = request.HasField("size")
    if resizing:
        _require_file(node)
        if not request.opened:
            access.require(node, W_OK)
        _check_size(request.size)
    uid, gid = _new_owner(access, node, request)
    if context.bearer and _only_drops_privileges(context, node, request):
        mode = node.type | request.mode & 0o7777
    else:
        mode = _new_mode(access, node, request, gid)
    _check_times(access, node, request)
    if resizing:
        truncation.require_none(node)
        shrinking = request.size <= node.inode.size and not request.grow_only
        restored.require_data(node, shrinking=shrinking)
        restored.require_no_surplus(tree, node)

    inode = node.inode
    await tree.touch(node)
    inode.uid, inode.gid, inode.mode = uid, gid, mode
    if resizing:
        size = max(request.size, inode.size) if request.grow_only else request.size
        truncation.resize(context, tree, operation, node, size)
    if request.HasField("mode"):
        inode.mode = mode
    if request.atime_now:
        tree.stamp(inode.atime)
    elif request.HasField("atime"):
        inode.atime.CopyFrom(request.atime)
    if request.mtime_now:
        tree.stamp(inode.mtime)
    elif request.HasField("mtime"):
        inode.mtime.CopyFrom(request.mtime)
        if node.record.HasField("truncation"):
            node.record.truncation.keep_mtime = True
    return await context.answer(tree, node)


def _new_owner(access: Access, node: Node, request: SetAttributes) -> tuple[int, int]:
    uid, gid = node.inode.uid, node.inode.gid
    if request.HasField("uid") and request.uid != _UNCHANGED_ID:
        access.require_owner(node)
        if request.uid != uid and not access.exempt:
            raise Refusal(EPERM)
        uid = request.uid
    if request.HasField("gid") and request.gid != _UNCHANGED_ID:
        access.require_owner(node)
        if request.gid != gid and not access.acts_for_group(request.gid):
            raise Refusal(EPERM)
        gid = request.gid
    return uid, gid


def _new_mode(access: Access, node: Node, request: SetAttributes, gid: int) -> int:
    mode = node.inode.mode
    if request.HasField("mode"):
        if node.type == stat.S_IFLNK:
            raise Refusal(EOPNOTSUPP)
        mode = node.type | request.mode & 0o7777
    elif (request.HasField("uid") or request.HasField("gid")) and not node.is_directory:
        mode = access.without_privileges(node)
        if mode == node.inode.mode:
            return mode
    else:
        return mode
    access.require_owner(node)
    return mode if access.acts_for_group(gid) else mode & ~stat.S_ISGID


def _only_drops_privileges(context: Context, node: Node, request: SetAttributes) -> bool:
    """A kernel asks for this on behalf of any writer, and a user's mount is not trusted to."""
    old, new = node.inode.mode & 0o7777, request.mode & 0o7777
    lost = old ^ new
    privileges = old & (stat.S_ISUID | stat.S_ISGID)
    return (
        request.HasField("mode")
        and node.type == stat.S_IFREG
        and lost != 0
        and lost & privileges == lost
        and context.may_use(node, W_OK)
    )


def _check_times(access: Access, node: Node, request: SetAttributes) -> None:
    if max(request.atime.nanoseconds, request.mtime.nanoseconds) >= 1_000_000_000:
        raise Refusal(EINVAL)
    if request.atime_now and request.mtime_now:
        if not access.acts_for_owner(node):
            access.require(node, W_OK)
    elif (
        request.atime_now
        or request.HasField("atime")
        # Resizing sets mtime to now anyway.
        or (not request.HasField("size") if request.mtime_now else request.HasField("mtime"))
    ):
        access.require_owner(node)


async def publish(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.publish
    node = await context.walk(tree).node(operation.at, follow=True)
    _require_file(node)
    _check_size(request.size)
    inode = node.inode
    await tree.touch(node)
    tree.stamp(inode.mtime)
    _count_stored(inode, request)
    if request.epoch == inode.content.epoch:
        inode.size = max(inode.size, request.size)
    inode.data_version += 1
    # A kernel does this at the write itself, and a chmod may have come since.
    if not context.access.exempt:
        inode.mode = context.access.without_privileges(node)
    return await context.answer(tree, node)


def _count_stored(inode: Inode, request: Publish) -> None:
    # Writes are not cut off at the size, which may still lag behind them.
    stored = inode.stored_bytes
    if request.punched_bytes:
        stored = max(min(stored, chunk.whole_blocks(inode.size)) - request.punched_bytes, 0)
    known = request.HasField("written_bytes")
    stored += request.written_bytes if known else max(request.size - inode.size, 0)
    inode.stored_bytes = min(stored, chunk.MAX_FILE_BYTES)


async def widen(context: Context, tree: Tree, operation: Operation) -> Result:
    node = await context.walk(tree).node(operation.at, follow=True)
    _require_file(node)
    truncation.require_none(node)
    if not node.inode.content.wide:
        node.inode.content.wide = True
        tree.save(node)
    return await context.answer(tree, node)


def _require_file(node: Node) -> None:
    if node.type != stat.S_IFREG:
        raise Refusal(EISDIR if node.is_directory else EINVAL)


def _check_size(size: int) -> None:
    if size > chunk.MAX_FILE_BYTES:
        raise Refusal(EFBIG)


async def set_layout(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.set_layout.layout
    node = await context.walk(tree).node(operation.at, follow=True)
    if not node.is_directory:
        raise Refusal(ENOTDIR, "a file keeps the layout it was made with; set it on a directory")
    context.access.unchecked().require(node, W_OK)
    layout = Layout()
    layout.CopyFrom(node.inode.layout)
    layout.MergeFrom(request)
    _check_layout(layout)
    if request.replicas or request.stripe:
        _check_chains(context, layout)
    await tree.touch(node)
    node.inode.layout.CopyFrom(layout)
    return await context.answer(tree, node)


def _check_layout(layout: Layout) -> None:
    size = layout.chunk_bytes
    if size and (
        size.bit_count() > 1 or not chunk.MIN_CHUNK_BYTES <= size <= chunk.MAX_CHUNK_BYTES
    ):
        raise Refusal(
            EINVAL,
            f"a chunk cannot have {size} bytes; give a power of two "
            f"from {chunk.MIN_CHUNK_BYTES} to {chunk.MAX_CHUNK_BYTES}",
        )
    if layout.replicas > chunk.MAX_REPLICAS:
        raise Refusal(
            EINVAL,
            f"a chain cannot have {layout.replicas} replicas; give at most {chunk.MAX_REPLICAS}, "
            "and no more than the cluster has disks",
        )


def _check_chains(context: Context, layout: Layout) -> None:
    refusal = context.chain_refusals.get(layout.replicas)
    if refusal is None:
        raise NeedsNewChains(layout.replicas)
    if refusal:
        raise Refusal(EINVAL, refusal)
    width = context.placement.width(layout.replicas)
    if layout.stripe > (widest := min(width, chunk.MAX_STRIPE)):
        raise Refusal(
            EINVAL,
            f"a stripe of {layout.stripe} is too wide for the chain table, which has {width} "
            f"chains for this replica count; give at most {widest}",
        )
