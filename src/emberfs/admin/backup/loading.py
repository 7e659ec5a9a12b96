"""Loads a dump into stores that hold nothing of value. They stay closed until it is complete."""

import hashlib
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from emberfs.admin.backup.file import Part, Reader, Rows, Summary, pack_row
from emberfs.admin.backup.renewal import Renewal
from emberfs.admin.backup.stores import (
    PAGE_ROWS,
    Stores,
    erase,
    lasting_ranges,
    pages,
)
from emberfs.errors import SetupError
from emberfs.kv import closure
from emberfs.kv.interface import Transaction, decode_counter
from emberfs.manager.state import ALL_KEYS, read_cluster
from emberfs.meta import keys
from emberfs.proto.common_pb2 import Fence
from emberfs.proto.meta_records_pb2 import Closure, DumpHeader

_ALL_BUT_THE_CLOSURE = (b"\0", closure.KEY), (closure.KEY + b"\0", b"\xff")


async def is_vacant(stores: Stores, header: DumpHeader) -> bool:
    """Whether nothing would be lost with them, given this dump."""
    if not await stores.manager.transact(partial(_managers_vacant, header)):
        return False
    unfinished = await stores.manager.transact(closure.read_closure)
    return await stores.meta.transact(partial(_meta_vacant, header, unfinished))


async def load(
    stores: Stores,
    file: BinaryIO,
    name: str,
    verified: Summary,
    *,
    networked: bool,
    before_opening: Callable[[], None] = lambda: None,
) -> None:
    header, now_ns = verified.header, time.time_ns()
    if now_ns < header.created_ns:
        raise SetupError(
            f"this machine's clock is behind the time at which {name} was made, and new ids are "
            "taken from it; set the clock"
        )
    renewal = Renewal(header.created_ns, now_ns, secrets.randbelow((1 << 63) - 1) + 1, networked)
    mark = Closure(loading=True, cluster_id=header.cluster_id, since_ns=now_ns, store=renewal.store)
    await _claim(stores, header, mark)
    guard = partial(_require_claim, mark)
    for store in (stores.manager, stores.meta):
        for bounds in _ALL_BUT_THE_CLOSURE:
            await erase(store, bounds, guard)
    written = await _copy(stores, Reader(file, name), mark, verified)
    if await _read_back(stores) != written:
        raise SetupError("the store does not read back as it was written; check the engine's disks")
    before_opening()
    await _open(stores, mark, renewal)


def _superseded(closed: Closure, header: DumpHeader) -> bool:
    same = closed.cluster_id == header.cluster_id
    return closed.loading or (same and closed.since_ns <= header.created_ns)


async def _managers_vacant(header: DumpHeader, kv: Transaction) -> bool:
    if closed := await closure.read_closure(kv):
        return _superseded(closed, header)
    return await _is_empty(kv)


async def _meta_vacant(header: DumpHeader, managers: Closure | None, kv: Transaction) -> bool:
    if closed := await closure.read_closure(kv):
        return _superseded(closed, header)
    identity, next_inode = map(decode_counter, await kv.get_many((keys.STORE, keys.NEXT_INODE)))
    # A load stopped between its last two steps, and no meta server serves without a manager.
    if managers and managers.loading and managers.store == identity:
        return True
    # A meta server that was started on an empty store leaves a root behind.
    return next_inode == keys.ROOT + 1 or await _is_empty(kv)


async def _is_empty(kv: Transaction) -> bool:
    """Of anybody's keys: a mistyped directory may be another program's LMDB."""
    return not await kv.range(b"\0", b"\xff", limit=1)


async def _claim(stores: Stores, header: DumpHeader, mark: Closure) -> None:
    occupied = SetupError(
        "the target already holds a cluster, other data, or a later state than this dump; load "
        "into an empty database or a new ?prefix=NAME, or move both stores' directories aside"
    )
    if not await is_vacant(stores, header):
        raise occupied
    unfinished = await stores.manager.transact(closure.read_closure)

    async def claim_meta(kv: Transaction) -> None:
        if not await _meta_vacant(header, unfinished, kv):
            raise occupied
        kv.set(closure.KEY, mark.SerializeToString())

    async def claim_managers(kv: Transaction) -> None:
        if not await _managers_vacant(header, kv):
            raise occupied
        kv.set(closure.KEY, mark.SerializeToString())

    await stores.meta.transact(claim_meta)
    await stores.manager.transact(claim_managers)


async def _require_claim(mark: Closure, kv: Transaction) -> None:
    if await closure.read_closure(kv) != mark:
        raise SetupError("another load has taken over this store; let that one finish")


async def _copy(stores: Stores, reader: Reader, mark: Closure, verified: Summary) -> bytes:
    """Returns the digest of the rows."""

    async def store_rows(rows: Rows, kv: Transaction) -> None:
        await _require_claim(mark, kv)
        for key, value in rows:
            kv.set(key, value)

    digest = hashlib.sha256()
    for part, rows in reader.blocks():
        store = stores.manager if part == Part.MANAGER else stores.meta
        await store.transact(partial(store_rows, rows))
        digest.update(_packed(rows))
    if reader.digest != verified.digest:
        raise SetupError("the dump changed while it was being loaded; run `emberfs load` again")
    return digest.digest()


async def _read_back(stores: Stores) -> bytes:
    digest = hashlib.sha256()
    parts = [(stores.manager, ALL_KEYS, PAGE_ROWS)]
    parts += [(stores.meta, bounds, page_rows) for bounds, page_rows in lasting_ranges()]
    for part in parts:
        async for rows in pages(*part):
            digest.update(_packed(rows))
    return digest.digest()


def _packed(rows: Rows) -> bytes:
    return b"".join([pack_row(*row) for row in rows])


async def _open(stores: Stores, mark: Closure, renewal: Renewal) -> None:
    """Each step may run again after it has committed, and then finds its own identity."""

    async def open_meta(kv: Transaction) -> Fence:
        identity, version, horizon = map(
            decode_counter, await kv.get_many((keys.STORE, keys.FENCE_VERSION, keys.NEXT_SESSION))
        )
        if identity == renewal.store:
            return Fence(version=version, horizon=horizon)
        await _require_claim(mark, kv)
        kv.clear(closure.KEY)
        return await renewal.renew_meta(kv)

    async def open_managers(fence: Fence, kv: Transaction) -> None:
        if (await read_cluster(kv)).meta_store != renewal.store:
            await _require_claim(mark, kv)
            kv.clear(closure.KEY)
            await renewal.renew_managers(kv, fence)

    await stores.manager.transact(partial(open_managers, await stores.meta.transact(open_meta)))
