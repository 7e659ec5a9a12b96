"""Who may do what: Linux's rules, for a caller without capabilities unless it is root."""

import stat
from errno import EACCES, EPERM
from os import R_OK, W_OK, X_OK

from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Node
from emberfs.proto.meta_pb2 import Caller

_SETGID_PROGRAM = stat.S_ISGID | stat.S_IXGRP
_PUBLIC = stat.S_ISVTX | stat.S_IWOTH


class Access:
    __slots__ = ("_caller", "checked", "exempt", "rights", "uid")

    def __init__(self, caller: Caller, *, trust_kernel: bool = True) -> None:
        self._caller = caller
        self.uid = caller.uid
        self.checked = caller.checked and trust_kernel
        self.exempt = self.checked or self.uid == 0
        self.rights = b"" if self.exempt else caller.SerializeToString()
        """Callers that have the same may search the same directories."""

    @property
    def gid(self) -> int:
        return self._caller.gid

    def unchecked(self) -> "Access":
        """For questions that the kernel cannot have answered."""
        return Access(self._caller, trust_kernel=False)

    def acts_for_group(self, gid: int) -> bool:
        return self.exempt or gid == self._caller.gid or gid in self._caller.groups

    def acts_for_owner(self, node: Node) -> bool:
        return self.exempt or self.uid == node.inode.uid

    def permits(self, node: Node, bits: int) -> bool:
        if self.exempt:
            return not bits & X_OK or node.is_directory or bool(node.inode.mode & 0o111)
        inode = node.inode
        shift = 6 if self.uid == inode.uid else 3 if self.acts_for_group(inode.gid) else 0
        return (inode.mode >> shift) & bits == bits

    def require(self, node: Node, bits: int) -> None:
        if not self.permits(node, bits):
            raise Refusal(EACCES)

    def require_owner(self, node: Node) -> None:
        if not self.acts_for_owner(node):
            raise Refusal(EPERM)

    def is_sticky(self, directory: Node) -> bool:
        """Whether the caller may remove only its own entries there."""
        return bool(directory.inode.mode & stat.S_ISVTX) and not self.acts_for_owner(directory)

    def require_removable(self, directory: Node, node: Node) -> None:
        self.require(directory, W_OK | X_OK)
        if self.is_sticky(directory):
            self.require_owner(node)

    def require_linkable(self, node: Node) -> None:
        """As with fs.protected_hardlinks: nobody pins a file that they could not change."""
        mode = node.inode.mode
        privileged = mode & stat.S_ISUID or mode & _SETGID_PROGRAM == _SETGID_PROGRAM
        if node.type != stat.S_IFREG or privileged or not self.permits(node, R_OK | W_OK):
            self.require_owner(node)

    def require_not_planted(self, directory: Node, node: Node) -> None:
        """In a directory like /tmp, O_CREAT refuses a stranger's link, socket or device."""
        if (
            directory.inode.mode & _PUBLIC == _PUBLIC
            and node.type in (stat.S_IFLNK, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK)
            and node.inode.uid not in (self.uid, directory.inode.uid)
        ):
            raise Refusal(EACCES)

    def mode_in_group(self, mode: int, gid: int) -> int:
        """The mode of a new file that inherits this group."""
        if mode & _SETGID_PROGRAM == _SETGID_PROGRAM and not self.acts_for_group(gid):
            return mode & ~stat.S_ISGID
        return mode

    def without_privileges(self, node: Node) -> int:
        """The mode after the caller has written to the file or changed its owner."""
        mode = node.inode.mode & ~stat.S_ISUID
        if mode & stat.S_IXGRP or not self.acts_for_group(node.inode.gid):
            mode &= ~stat.S_ISGID
        return mode
