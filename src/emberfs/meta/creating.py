"""Open, Make and Link."""

import stat
from errno import EEXIST, EINVAL, EISDIR, ELOOP, EMLINK, ENOENT, ENXIO, EPERM
from os import R_OK, W_OK, X_OK

from emberfs.meta import restored, truncation
from emberfs.meta.context import Context
from emberfs.meta.paths import Place, Walk, check_path
from emberfs.meta.stops import Postponed, Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Inode, Make, Open, Operation, Result
from emberfs.proto.meta_records_pb2 import InodeRecord

MAX_LINKS = (1 << 31) - 1

_DEVICES = (stat.S_IFCHR, stat.S_IFBLK)
_SPECIAL = (*_DEVICES, stat.S_IFIFO, stat.S_IFSOCK)
_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, *_SPECIAL)
_DIRECTORY_PERMISSIONS = 0o1777


async def open_file(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.open
    walk = context.walk(tree)
    place = await walk.place(operation.at)
    if not request.create:
        node = await walk.resolve(place, follow=not request.no_follow)
    else:
        place, found = await _find_or_free(walk, place, request)
        if not found:
            record = InodeRecord()
            record.inode.mode = stat.S_IFREG | request.mode & 0o7777
            node = await _create(context, tree, place, record, beside_last=request.beside_last)
            return await context.answer(tree, node, created=True)
        node = found
        context.access.require_not_planted(place.directory, node)

    _check_open(context, node, request)
    truncation.require_none(node)
    restored.require_data(node, shrinking=request.truncate or request.truncate_later)
    if request.write or request.truncate:
        restored.require_no_surplus(tree, node)
    if node.record.orphan_round and node.record.orphan_round != await tree.round():
        # The caller's last renewal did not name it, so it must wait for the caller's next.
        if not tree.writable:
            raise Postponed
        await tree.orphan(node)
    if request.truncate:
        await tree.touch(node)
        truncation.resize(context, tree, operation, node, 0)
    return await context.answer(tree, node)


async def _find_or_free(walk: Walk, place: Place, request: Open) -> tuple[Place, Node | None]:
    while True:
        if place.is_entry and place.slash:
            raise Refusal(EISDIR)
        node = await walk.lookup(place)
        if node and request.exclusive:
            raise Refusal(EEXIST)
        if not (node and node.type == stat.S_IFLNK and place.name) or request.no_follow:
            return place, node
        place = await walk.through(place, node)


def _check_open(context: Context, node: Node, request: Open) -> None:
    bits = (R_OK if request.read else 0) | (W_OK if request.write or request.truncate else 0)
    if node.type == stat.S_IFLNK:
        raise Refusal(ELOOP)
    if node.is_directory and (request.create or bits & W_OK):
        raise Refusal(EISDIR)
    context.access.require(node, bits)
    if node.type in _SPECIAL:
        # Only a kernel can put something behind these.
        raise Refusal(ENXIO)


async def make(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.make
    inode = _requested_inode(request)
    directory = stat.S_ISDIR(inode.mode)
    ancestor = None

    async def make_ancestor(place: Place) -> Node:
        nonlocal ancestor
        mode = stat.S_IFDIR | request.parents_mode & _DIRECTORY_PERMISSIONS
        ancestor = await _create(context, tree, place, InodeRecord(inode=Inode(mode=mode)))
        return ancestor

    walk = context.walk(tree)
    place = await walk.place(operation.at, make_ancestor if directory and request.parents else None)
    if place.name == b"." and place.directory is ancestor:
        return await context.answer(tree, place.directory, created=True)
    if directory and request.exist_ok and (node := await _existing_directory(walk, place)):
        return await context.answer(tree, node)
    await _require_free(walk, place, directory=directory)
    node = await _create(context, tree, place, InodeRecord(inode=inode))
    return await context.answer(tree, node, created=True)


def _requested_inode(request: Make) -> Inode:
    file_type = request.mode & ~0o7777 or stat.S_IFREG
    if file_type not in _TYPES:
        raise Refusal(EINVAL)
    if file_type == stat.S_IFLNK:
        if not request.target:
            raise Refusal(ENOENT)
        check_path(request.target)
        return Inode(mode=file_type | 0o777, target=request.target, size=len(request.target))
    permissions = request.mode & (_DIRECTORY_PERMISSIONS if file_type == stat.S_IFDIR else 0o7777)
    device = request.device if file_type in _DEVICES else 0
    return Inode(mode=file_type | permissions, device=device)


async def _existing_directory(walk: Walk, place: Place) -> Node | None:
    try:
        node = await walk.resolve(place, follow=True)
    except Refusal:
        return None
    return node if node.is_directory else None


async def link(context: Context, tree: Tree, operation: Operation) -> Result:
    node = await context.walk(tree).node(operation.link.source, follow=operation.link.follow)
    walk = context.walk(tree)
    place = await walk.place(operation.at)
    await _require_free(walk, place, directory=False)
    context.access.require_linkable(node)
    context.access.require(place.directory, W_OK | X_OK)
    if node.is_directory:
        raise Refusal(EPERM)
    if not node.inode.links:
        raise Refusal(ENOENT)
    if node.inode.links >= MAX_LINKS:
        raise Refusal(EMLINK)
    await tree.touch(node)
    node.inode.links += 1
    tree.add_entry(place.directory, place.name, node)
    return await context.answer(tree, node)


async def _require_free(walk: Walk, place: Place, *, directory: bool) -> None:
    if not place.is_entry or await walk.lookup(place):
        raise Refusal(EEXIST)
    if place.slash and not directory:
        raise Refusal(ENOENT)


async def _create(
    context: Context, tree: Tree, place: Place, record: InodeRecord, *, beside_last: bool = False
) -> Node:
    access, parent, inode = context.access, place.directory.inode, record.inode
    file_type = stat.S_IFMT(inode.mode)
    access.require(place.directory, W_OK | X_OK)
    whiteout = file_type == stat.S_IFCHR and not inode.device
    if file_type in _DEVICES and not (access.exempt or whiteout):
        raise Refusal(EPERM)

    inode.uid, inode.gid, inode.links = access.uid, access.gid, 1
    if parent.mode & stat.S_ISGID:
        inode.gid = parent.gid
        inode.mode = access.mode_in_group(inode.mode, parent.gid)
    if file_type == stat.S_IFDIR:
        inode.links = 2
        inode.mode |= parent.mode & stat.S_ISGID
        inode.layout.CopyFrom(parent.layout)
    inode.id = number = await context.numbers.take()
    if file_type == stat.S_IFREG:
        inherited = parent.layout.SerializeToString()
        if not (beside_last and context.last_placed[0] == inherited):
            placed = Inode(layout=parent.layout)
            context.placement.lay_out(placed.layout, placed.content)
            context.last_placed = inherited, placed.SerializeToString()
        inode.MergeFromString(context.last_placed[1])
        inode.content.id = number
    node = tree.create(record)
    tree.add_entry(place.directory, place.name, node)
    return node
