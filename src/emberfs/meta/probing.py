"""MakeProbe."""

import stat
from errno import EINVAL, EPERM

from emberfs.chunk import MAX_STRIPE, MIN_CHUNK_BYTES
from emberfs.meta.context import Context
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Tree
from emberfs.proto.common_pb2 import Content
from emberfs.proto.meta_pb2 import Inode, Operation, Result
from emberfs.proto.meta_records_pb2 import InodeRecord


async def make_probe(context: Context, tree: Tree, operation: Operation) -> Result:
    chains = operation.make_probe.chains
    if context.bearer:
        # It would take space without the right to write to any directory.
        raise Refusal(EPERM, "a user's token may not make a probe; use the cluster's own")
    if not 0 < len(chains) <= MAX_STRIPE:
        raise Refusal(EINVAL, f"a probe has 1 to {MAX_STRIPE} chains, not {len(chains)}")
    if not context.placement.knows(chains):
        # The collector would wait for such a chain for ever.
        raise Refusal(EINVAL, "the meta server does not know all of these chains; try again")
    number = await context.numbers.take()
    content = Content(id=number, chunk_bytes=MIN_CHUNK_BYTES, chains=chains, wide=True)
    node = tree.create(InodeRecord(inode=Inode(id=number, mode=stat.S_IFREG, content=content)))
    await tree.orphan(node)
    return await context.answer(tree, node, created=True)
