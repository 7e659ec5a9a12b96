"""What an operation is given."""

from dataclasses import dataclass, field

from emberfs.meta.access import Access
from emberfs.meta.bearer import Bearer
from emberfs.meta.inode_numbers import InodeNumbers
from emberfs.meta.paths import Walk
from emberfs.meta.placement import Placement
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Inode, Result


@dataclass(slots=True)
class Context:
    """One per batch. It outlasts the batch's transactions, which each bring their own Tree."""

    access: Access
    session: int
    placement: Placement
    numbers: InodeNumbers
    listings: int
    """How many of the operations share the reply's room for entries."""
    bearer: Bearer | None
    """Unless the caller has the cluster's own token."""
    chain_refusals: dict[int, str] = field(default_factory=dict)
    """What Placement.ensure_chains answered, by replica count."""

    def walk(self, tree: Tree) -> Walk:
        return Walk(tree, self.access)

    def may_use(self, node: Node, bit: int) -> bool:
        """For what a descriptor allows: a chmod takes nothing from one that is open."""
        opened = self.bearer is not None and self.bearer.has_open(node.id, bit)
        return opened or self.access.permits(node, bit)

    async def describe(self, tree: Tree, node: Node, inode: Inode) -> None:
        inode.CopyFrom(node.inode)
        if node.is_directory:
            await tree.complete_directory(inode)
            self.placement.fill(inode.layout)

    async def answer(self, tree: Tree, node: Node, *, created: bool = False) -> Result:
        result = Result(created=created)
        await self.describe(tree, node, result.inode)
        return result
