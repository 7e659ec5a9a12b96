"""The stored format's version, and what a new file system starts with."""

import stat

from emberfs.errors import SetupError
from emberfs.kv.interface import Transaction, decode_counter, encode_counter
from emberfs.meta import keys
from emberfs.meta.tree import Tree
from emberfs.proto.meta_pb2 import Inode
from emberfs.proto.meta_records_pb2 import InodeRecord

FORMAT = 1
ROOT_MODE = stat.S_IFDIR | 0o1777
"""Like /tmp: whoever has the cluster's token can start work without root."""


async def prepare(transaction: Transaction, wall_ns: int) -> None:
    if stored := await transaction.get(keys.FORMAT):
        if (found := decode_counter(stored)) > FORMAT:
            raise SetupError(
                f"the metadata has format {found}, but this emberfs reads only up to {FORMAT}; "
                "upgrade emberfs"
            )
        return
    transaction.set(keys.FORMAT, encode_counter(FORMAT))
    transaction.set(keys.NEXT_INODE, encode_counter(keys.ROOT + 1))
    transaction.set(keys.NEXT_SESSION, encode_counter(1))
    transaction.set(keys.ROUND, encode_counter(1))
    tree = Tree(transaction, wall_ns)
    tree.create(InodeRecord(inode=Inode(id=keys.ROOT, mode=ROOT_MODE, links=2, parent=keys.ROOT)))
    tree.flush()


async def identify(transaction: Transaction, if_new: int) -> tuple[int, str]:
    """The store's identity, and the id of the cluster that it has joined, if any."""
    stored, cluster_id = await transaction.get_many((keys.STORE, keys.CLUSTER))
    if stored is None:
        transaction.set(keys.STORE, stored := encode_counter(if_new))
    return decode_counter(stored), (cluster_id or b"").decode()


async def join(transaction: Transaction, cluster_id: str) -> str:
    """Returns the cluster that the store belongs to, which is another if that came first."""
    if (stored := await transaction.get(keys.CLUSTER)) is None:
        transaction.set(keys.CLUSTER, stored := cluster_id.encode())
    return stored.decode()
