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
    last_placed: tuple[bytes | None, bytes] = (None, b"")
    """The layout that the last new file inherited, and an Inode of the one that it got."""
    result: Result = field(init=False)
    """An empty one for `answer` to fill, where the executor wants it: a copy costs much."""

    def walk(self, tree: Tree) -> Walk:
        return Walk(tree, self.access)

    def may_use(self, node: Node, bit: int) -> bool:
        """For what a descriptor allows: a chmod takes nothing from one that is open."""
        opened = self.bearer is not None and self.bearer.has_open(node.id, bit)
        return opened or self.access.permits(node, bit)

    async def describe(self, tree: Tree, node: Node, inode: Inode) -> None:
        inode.CopyFrom(node.inode)
        if node.is_directory:
            await self._complete(tree, inode)

    async def _complete(self, tree: Tree, directory: Inode) -> None:
        await tree.complete_directory(directory)
        self.placement.fill(directory.layout)

    async def answer(self, tree: Tree, node: Node, *, created: bool = False) -> Result:
        result = self.result
        result.inode.CopyFrom(node.inode)
        if created:
            result.created = True
        if node.is_directory:
            await self._complete(tree, result.inode)
        return result
