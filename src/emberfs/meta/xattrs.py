"""Extended attributes in the `user.` namespace, with Linux's rules and errors."""

import stat
from errno import E2BIG, EEXIST, EINVAL, ENODATA, ENOSPC, EOPNOTSUPP, EPERM, ERANGE
from os import R_OK, W_OK

from emberfs.meta import keys
from emberfs.meta.context import Context
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Operation, Result
from emberfs.xattr import MAX_LIST_BYTES, MAX_NAME_BYTES, MAX_TOTAL_BYTES, MAX_VALUE_BYTES, PREFIX

_BYTES_PER_WORK = 1000


async def get_xattr(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.get_xattr
    _check_length(request.name)
    node = await context.walk(tree).node(operation.at, follow=request.follow)
    _check_rights(context, node, request.name, R_OK)
    value = await tree.kv.get(keys.xattr(node.id, request.name))
    if value is None:
        raise Refusal(ENODATA)
    tree.work += len(value) // _BYTES_PER_WORK
    return Result(value=value)


async def list_xattrs(context: Context, tree: Tree, operation: Operation) -> Result:
    node = await context.walk(tree).node(operation.at, follow=operation.list_xattrs.follow)
    if not node.inode.xattr_bytes:
        return Result()
    # Every change also changes the inode, which is what this conflicts on.
    rows = await keys.scan(tree.kv, keys.siblings(keys.xattr(node.id, b"")))
    tree.work += len(rows) + node.inode.xattr_bytes // _BYTES_PER_WORK
    return Result(names=[keys.name_in(key) for key, _ in rows])


async def set_xattr(context: Context, tree: Tree, operation: Operation) -> Result:
    request = operation.set_xattr
    name, value = request.name, request.value if request.HasField("value") else None
    _check_length(name)
    if len(request.value) > MAX_VALUE_BYTES:
        raise Refusal(E2BIG)
    node = await context.walk(tree).node(operation.at, follow=request.follow)
    _check_rights(context, node, name, W_OK)
    key = keys.xattr(node.id, name)
    old = await tree.kv.get(key)
    if old is None and (request.replace or value is None):
        raise Refusal(ENODATA)
    if old is not None and request.create:
        raise Refusal(EEXIST)

    listed = (len(name) + 1) * ((value is not None) - (old is not None))
    name_bytes = node.record.xattr_name_bytes + listed
    total_bytes = node.inode.xattr_bytes + listed + len(value or b"") - len(old or b"")
    if name_bytes > MAX_LIST_BYTES or total_bytes > MAX_TOTAL_BYTES:
        raise Refusal(
            ENOSPC,
            f"a file's extended attributes have at most {MAX_TOTAL_BYTES} bytes, "
            f"and their names {MAX_LIST_BYTES}; remove some",
        )
    await tree.touch(node)
    node.record.xattr_name_bytes, node.inode.xattr_bytes = name_bytes, total_bytes
    if value is None:
        tree.kv.clear(key)
    else:
        tree.kv.set(key, value)
        tree.work += len(value) // _BYTES_PER_WORK
    return await context.answer(tree, node)


def _check_length(name: bytes) -> None:
    if not 0 < len(name) <= MAX_NAME_BYTES:
        raise Refusal(ERANGE)
    if 0 in name:
        raise Refusal(EINVAL, "an attribute's name cannot contain a NUL byte")


def _check_rights(context: Context, node: Node, name: bytes, bits: int) -> None:
    if not name.startswith(PREFIX):
        raise Refusal(EOPNOTSUPP, "only attributes whose names start with `user.` are kept")
    if node.type not in (stat.S_IFREG, stat.S_IFDIR):
        raise Refusal(EPERM if bits == W_OK else ENODATA)
    if bits == W_OK and node.is_directory and context.access.is_sticky(node):
        raise Refusal(EPERM)
    context.access.require(node, bits)
    if name == PREFIX:
        raise Refusal(EINVAL)
