"""Rename."""

from errno import EBUSY, EEXIST, EINVAL, EISDIR, ENOENT, ENOTDIR, ENOTEMPTY
from os import W_OK, X_OK

from emberfs.meta.access import Access
from emberfs.meta.context import Context
from emberfs.meta.paths import Place
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Operation, Rename, Result


async def rename(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.rename
    if request.no_replace and request.exchange:
        raise Refusal(EINVAL)
    walk = context.walk(tree)
    old = await walk.place(operation.at)
    new = await context.walk(tree).place(request.to)
    if not old.is_entry:
        raise Refusal(EBUSY)
    if not new.is_entry:
        raise Refusal(EEXIST if request.no_replace else EBUSY)
    source = await walk.lookup(old)
    if not source:
        raise Refusal(ENOENT)
    target = await walk.lookup(new)
    if request.no_replace and target:
        raise Refusal(EEXIST)
    if request.exchange and not target:
        raise Refusal(ENOENT)

    # These walks read every ancestor, which is what makes crossing renames conflict.
    if old.directory is not new.directory:
        if source.is_directory and await tree.is_within(new.directory, source):
            raise Refusal(EINVAL)
        if target and target.is_directory and await tree.is_within(old.directory, target):
            raise Refusal(EINVAL if request.exchange else ENOTEMPTY)
    # A trailing slash asks for a directory: the one that will be there, or in an exchange, is.
    named = target if request.exchange and target else source
    if (old.slash and not source.is_directory) or (new.slash and not named.is_directory):
        raise Refusal(ENOTDIR)
    if source is target:
        return await context.answer(tree, source)
    _check_rights(context.access, request, old, source, new, target)
    if target and target.is_directory and not (request.exchange or await tree.is_empty(target)):
        raise Refusal(ENOTEMPTY)

    tree.drop_entry(old.directory, old.name, source)
    if target and request.exchange:
        tree.drop_entry(new.directory, new.name, target)
        tree.add_entry(old.directory, old.name, target)
        await tree.touch(target)
    elif target:
        await tree.unlink(new.directory, new.name, target)
    tree.add_entry(new.directory, new.name, source)
    await tree.touch(source)
    return await context.answer(tree, source)


def _check_rights(
    access: Access, request: Rename, old: Place, source: Node, new: Place, target: Node | None
) -> None:
    access.require_removable(old.directory, source)
    if not target:
        access.require(new.directory, W_OK | X_OK)
    else:
        access.require_removable(new.directory, target)
        if not request.exchange and source.is_directory != target.is_directory:
            raise Refusal(ENOTDIR if source.is_directory else EISDIR)
    # A directory that moves has its ".." rewritten.
    if old.directory is not new.directory:
        if source.is_directory:
            access.require(source, W_OK)
        if request.exchange and target and target.is_directory:
            access.require(target, W_OK)
