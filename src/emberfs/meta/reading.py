"""Stat, List, and the count of inodes."""

from errno import EINVAL, ENOTDIR
from os import R_OK, W_OK, X_OK

from emberfs.kv.interface import decode_counter
from emberfs.meta import keys
from emberfs.meta.context import Context
from emberfs.meta.paths import MAX_NAME_BYTES
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Tree
from emberfs.proto.meta_pb2 import Operation, Result

DEFAULT_LIST_ENTRIES = 1024
MAX_LIST_ENTRIES = 4096
MAX_LIST_BYTES = 8 << 20
"""For all the listings of a batch together; half of what a reply can hold."""


async def stat(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.stat
    if request.access & ~(R_OK | W_OK | X_OK):
        raise Refusal(EINVAL)
    node = await context.walk(tree).node(operation.at, follow=request.follow)
    if request.access:
        context.access.unchecked().require(node, request.access)
    result = await context.answer(tree, node)
    if node.is_directory and await tree.is_removed(node):
        result.inode.links = 0
    return result


async def count_inodes(context: Context, tree: Tree, operation: Operation) -> Result:
    tree.flush()
    counters = await keys.scan(tree.kv, keys.INODE_COUNTS)
    return Result(inodes=sum(decode_counter(value) for _, value in counters) % (1 << 64))


async def list_entries(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.list
    directory = await context.walk(tree).node(operation.at, follow=True)
    if not directory.is_directory:
        raise Refusal(ENOTDIR)
    context.access.require(directory, R_OK)
    result = await context.answer(tree, directory)
    if await tree.is_removed(directory):
        result.inode.links = 0
        return result

    limit = min(request.limit or DEFAULT_LIST_ENTRIES, MAX_LIST_ENTRIES)
    after = keys.entry(directory.id, request.after[:MAX_NAME_BYTES])
    found = await tree.entries_after(after, limit + 1)
    page = found[:limit]
    # Reading a directory shows its names; seeing their attributes takes searching it.
    with_inodes = request.with_inodes and context.access.permits(directory, X_OK)
    nodes = await tree.load_many([number for _, number, _ in page]) if with_inodes else []
    await tree.read_ahead_directories(nodes)
    room = MAX_LIST_BYTES // context.listings
    for index, (name, number, file_type) in enumerate(page):
        entry = result.entries.add(name=name, id=number, type=file_type)
        if nodes:
            await context.describe(tree, nodes[index], entry.inode)
        room -= entry.ByteSize()
        if room <= 0:
            break
    result.more = len(result.entries) < len(found)
    return result
