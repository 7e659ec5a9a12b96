"""Remove: unlink, rmdir, and a whole tree."""

from collections import deque
from dataclasses import dataclass, field
from errno import EBUSY, EINVAL, EISDIR, ENOENT, ENOTDIR, ENOTEMPTY
from os import R_OK, W_OK, X_OK

from emberfs.meta import keys
from emberfs.meta.access import Access
from emberfs.meta.context import Context
from emberfs.meta.stops import Postponed, Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Operation, Remove, Result

EAGER_ENTRIES = 200
"""A tree up to this size is taken apart at once, so that link counts outside it are exact."""
VETTED_PER_TRANSACTION = 2000
_VETTING_PAGE = 64
_MOST_WORK_PER_ENTRY = 6

_NOT_AN_ENTRY = {b"": EBUSY, b".": EINVAL, b"..": ENOTEMPTY}


async def remove(context: Context, tree: Tree, operation: Operation) -> Result:
    kind = operation.remove.kind
    if kind not in (Remove.FILE, Remove.EMPTY_DIRECTORY, Remove.TREE):
        raise Refusal(EINVAL)
    # No kernel has looked inside a tree.
    access = context.access.unchecked() if kind == Remove.TREE else context.access
    walk = context.walk(tree)
    place = await walk.place(operation.at)
    if not place.is_entry:
        raise Refusal(EISDIR if kind == Remove.FILE else _NOT_AN_ENTRY[place.name])
    node = await walk.lookup(place)
    if not node:
        raise Refusal(ENOENT)
    if kind == Remove.FILE and place.slash:
        raise Refusal(EISDIR if node.is_directory else ENOTDIR)
    access.require_removable(place.directory, node)
    if node.is_directory == (kind == Remove.FILE):
        raise Refusal(EISDIR if node.is_directory else ENOTDIR)
    if kind == Remove.EMPTY_DIRECTORY and not await tree.is_empty(node):
        raise Refusal(ENOTEMPTY)
    if kind == Remove.TREE and not access.exempt:
        await _vet(access, tree, node)

    await tree.unlink(place.directory, place.name, node)
    if node.is_directory and not node.record.orphan_round:
        await _dismantle_some(tree, node)
    return await context.answer(tree, node)


async def _dismantle_some(tree: Tree, top: Node) -> None:
    detached = [top]
    enough = tree.work + EAGER_ENTRIES * _MOST_WORK_PER_ENTRY
    while detached and tree.work < enough:
        detached += await tree.dismantle(detached.pop(), EAGER_ENTRIES + 1)


@dataclass(slots=True)
class _Visit:
    directory: Node
    name: bytes
    after: bytes
    """The key of the last entry fetched."""
    fetched: deque[tuple[bytes, int, int]] = field(default_factory=deque)
    passed: list[tuple[bytes, Node]] = field(default_factory=list)


async def _vet(access: Access, tree: Tree, top: Node) -> None:
    """Refuses unless the caller could remove everything below `top` by hand.

    A verdict holds only in the transaction that reached it. So when the tree is too large for one,
    the parts that have passed are removed in it, as `rm -r` would have, and the rest starts over.
    """
    stack = [await _enter(access, tree, top, b"")]
    passed = 0
    while stack:
        visit = stack[-1]
        if passed >= VETTED_PER_TRANSACTION:
            for each in stack:
                for name, node in each.passed:
                    await tree.unlink(each.directory, name, node)
            raise Postponed
        if not visit.fetched:
            visit.fetched.extend(await tree.entries_after(visit.after, _VETTING_PAGE))
            await tree.load_many([number for _, number, _ in visit.fetched])
        if not visit.fetched:
            stack.pop()
            if stack:
                stack[-1].passed.append((visit.name, visit.directory))
                passed += 1
            continue
        name, number, _ = visit.fetched.popleft()
        visit.after = keys.siblings(visit.after)[0] + name
        node = await tree.load(number)
        access.require_removable(visit.directory, node)
        if node.is_directory:
            stack.append(await _enter(access, tree, node, name))
        else:
            visit.passed.append((name, node))
            passed += 1


async def _enter(access: Access, tree: Tree, directory: Node, name: bytes) -> _Visit:
    everything = R_OK | W_OK | X_OK
    if not access.permits(directory, everything) and not await tree.is_empty(directory):
        access.require(directory, everything)
    # Whose a file is matters only in a sticky directory.
    index = keys.entry if access.is_sticky(directory) else keys.subdirectory
    return _Visit(directory, name, index(directory.id, b""))
