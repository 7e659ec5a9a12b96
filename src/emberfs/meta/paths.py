"""Path resolution, with Linux's errors in Linux's order."""

import stat
from collections.abc import Awaitable, Callable
from errno import EINVAL, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, ESTALE
from os import X_OK

from emberfs.meta import keys
from emberfs.meta.access import Access
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Location

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095
MAX_SYMLINKS = 40


class Place:
    """A path's last component, which need not exist. The name is empty if there is none."""

    __slots__ = ("directory", "name", "slash")

    def __init__(self, directory: Node, name: bytes, slash: bool) -> None:
        self.directory = directory
        self.name = name
        self.slash = slash

    @property
    def is_entry(self) -> bool:
        return self.name not in (b"", b".", b"..")


MakeMissing = Callable[[Place], Awaitable[Node]]


class Walk:
    """The resolution of one path."""

    __slots__ = ("_access", "_symlinks", "_tree")

    def __init__(self, tree: Tree, access: Access) -> None:
        self._tree = tree
        self._access = access
        self._symlinks = 0

    async def place(self, at: Location, make_missing: MakeMissing | None = None) -> Place:
        path, number, tree = at.path, at.base, self._tree
        if len(path) > MAX_PATH_BYTES or 0 in path:
            check_path(path)
        cut = path.rfind(b"/") + 1
        name, way = path[cut:], (self._access.rights, number, path[:cut])
        if name and (directory := tree.reached.get(way)):
            return Place(directory, name, False)
        base = await tree.find(keys.ROOT if path[:1] == b"/" else number or keys.ROOT)
        if base is None:
            raise Refusal(ENOENT if path else ESTALE)
        if not path:
            return Place(base, b"", False)
        place = await self._descend(base, path, make_missing)
        # A symbolic link on the way could be replaced without any directory being saved.
        if name and not self._symlinks:
            tree.reached[way] = place.directory
        return place

    async def node(self, at: Location, *, follow: bool) -> Node:
        if not at.path:
            if node := await self._tree.find(at.base or keys.ROOT):
                return node
            raise Refusal(ESTALE)
        return await self.resolve(await self.place(at), follow=follow)

    async def resolve(self, place: Place, *, follow: bool) -> Node:
        while node := await self.lookup(place):
            if node.type == stat.S_IFLNK and place.name and (follow or place.slash):
                place = await self.through(place, node)
            elif place.slash and not node.is_directory:
                raise Refusal(ENOTDIR)
            else:
                return node
        raise Refusal(ENOENT)

    async def lookup(self, place: Place) -> Node | None:
        """None means that the name is free, and so that the directory can take it."""
        directory, name = place.directory, place.name
        if not name or name == b".":
            return directory
        if name == b"..":
            if parent := await self._tree.find(directory.inode.parent):
                return parent
            raise Refusal(ENOENT)
        tree = self._tree
        if not tree.is_surely_present(directory) and await tree.is_removed(directory):
            raise Refusal(ENOENT)
        if len(name) > MAX_NAME_BYTES:
            raise Refusal(ENAMETOOLONG)
        return await tree.child(directory, name)

    async def through(self, place: Place, symlink: Node) -> Place:
        """Where the symbolic link at `place` leads."""
        self._symlinks += 1
        if self._symlinks > MAX_SYMLINKS:
            raise Refusal(ELOOP)
        target = symlink.inode.target
        start = await self._tree.load(keys.ROOT) if target[:1] == b"/" else place.directory
        reached = await self._descend(start, target, None)
        reached.slash |= place.slash
        return reached

    async def _descend(self, node: Node, path: bytes, make_missing: MakeMissing | None) -> Place:
        place = None
        for name in path.split(b"/"):
            if not name:
                continue
            if place:
                made = make_missing and not await self.lookup(place) and await make_missing(place)
                node = made or await self.resolve(place, follow=True)
            if node.type != stat.S_IFDIR:
                raise Refusal(ENOTDIR)
            if not self._access.exempt:
                self._access.require(node, X_OK)
            place = Place(node, name, False)
        if not place:
            return Place(node, b"", False)
        place.slash = path[-1:] == b"/"
        return place


def check_path(path: bytes) -> None:
    if len(path) > MAX_PATH_BYTES:
        raise Refusal(ENAMETOOLONG)
    if 0 in path:
        raise Refusal(EINVAL, "a path cannot contain a NUL byte")
