"""Writes a dump, and for a move retires the stores that it came from."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from emberfs.admin.backup.file import Part, Rows, Summary, Writer, may_be_dump, verify
from emberfs.admin.backup.snapshot import Snapshot
from emberfs.admin.backup.stores import Stores
from emberfs.errors import RpcError, SetupError
from emberfs.kv import closure
from emberfs.kv.interface import Transaction, decode_counter
from emberfs.kv.lmdb_files import sync_names
from emberfs.manager import state
from emberfs.manager.leadership import read_leader
from emberfs.meta import keys, schema
from emberfs.proto.meta_records_pb2 import Closure, DumpHeader


async def dump(stores: Stores, path: Path, *, move: bool, overwrite: bool) -> Summary:
    if os.path.lexists(path) and not (overwrite and _is_replaceable(path)):
        raise _in_the_way(path)
    header = await _describe(stores)
    try:
        descriptor, unfinished = tempfile.mkstemp(".unfinished", f"{path.name[:50]}.", path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "w+b") as file:
            async with _retired(stores, header, wanted=move):
                summary = await _write(stores, header, file, str(path))
                _publish(unfinished, path, overwrite)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    return summary


async def require_no_manager(stores: Stores) -> None:
    before = await stores.manager.transact(read_leader)
    await asyncio.sleep(before.lease_seconds / 2)
    if (after := await stores.manager.transact(read_leader)) != before:
        raise SetupError(
            f"the manager at {after.address} is running; stop the cluster before you move it"
        )


async def _describe(stores: Stores) -> DumpHeader:
    await stores.manager.transact(_require_whole)
    closed = await stores.meta.transact(_require_whole)
    cluster = await stores.manager.transact(state.read_cluster)
    identity, meta_format = map(
        decode_counter,
        await stores.meta.transact(lambda kv: kv.get_many((keys.STORE, keys.FORMAT))),
    )
    if not (cluster.id and meta_format):
        raise SetupError("there is no cluster to dump there; name the stores that its services use")
    if cluster.format > state.FORMAT or meta_format > schema.FORMAT:
        raise SetupError("the cluster has a format of a later release; upgrade emberfs")
    if cluster.meta_store != identity:
        raise SetupError(
            "the managers' store and the meta servers' do not belong together; name one cluster's"
        )
    return DumpHeader(
        cluster_id=cluster.id,
        # A dump of a retired store must not pass for newer than what came after the move.
        created_ns=closed.since_ns if closed else time.time_ns(),
        manager_format=cluster.format,
        meta_format=meta_format,
    )


@asynccontextmanager
async def _retired(stores: Stores, header: DumpHeader, *, wanted: bool) -> AsyncIterator[None]:
    """A failure reopens what this closed. An earlier move stands, since it may have been loaded."""
    mark = Closure(cluster_id=header.cluster_id, since_ns=header.created_ns)

    async def close(kv: Transaction) -> None:
        kv.set(closure.KEY, mark.SerializeToString())

    both = (stores.meta, stores.manager) if wanted else ()
    open_ = [store for store in both if not await store.transact(closure.read_closure)]
    try:
        for store in open_:
            await store.transact(close)
        yield
    except BaseException:
        for store in open_:
            with suppress(RpcError):
                await store.transact(partial(_reopen, mark))
        raise


async def _reopen(mark: Closure, kv: Transaction) -> None:
    if await closure.read_closure(kv) == mark:
        kv.clear(closure.KEY)


async def _write(stores: Stores, header: DumpHeader, file: BinaryIO, name: str) -> Summary:
    writer, snapshot = Writer(file, header), Snapshot(stores.meta)
    try:
        await snapshot.begin()
        # After the beginning, so that it has every chain that a file names.
        writer.add(Part.MANAGER, await stores.manager.transact(_read_managers))
        async for rows in snapshot.pages():
            writer.add(Part.META, rows)
            await asyncio.sleep(0)  # The embedded engine never yields, not even to Ctrl-C.
    finally:
        with suppress(RpcError):  # The mark expires, and the next dump clears up.
            await snapshot.end()
    digest = writer.finish()
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (summary := verify(file, name)).digest != digest:
        raise SetupError(f"{name} does not read back as it was written; check its disk")
    return summary


async def _read_managers(kv: Transaction) -> Rows:
    """They read all of it in one transaction too, when one takes over."""
    await _require_whole(kv)
    return await keys.scan(kv, state.ALL_KEYS)


async def _require_whole(kv: Transaction) -> Closure | None:
    if (closed := await closure.read_closure(kv)) and closed.loading:
        raise closure.refusal(closed.SerializeToString())
    return closed


def _publish(unfinished: str, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(unfinished, path)
        except FileExistsError:
            raise _in_the_way(path) from None
        except OSError:  # Not every file system has links.
            if os.path.lexists(path):
                raise _in_the_way(path) from None
            overwrite = True
    if overwrite:
        os.replace(unfinished, path)
    sync_names(path.parent)


def _is_replaceable(path: Path) -> bool:
    return path.is_file() and may_be_dump(path)


def _in_the_way(path: Path) -> SetupError:
    if _is_replaceable(path):
        return SetupError(f"{path} exists; choose another name, or pass --overwrite")
    return SetupError(f"{path} exists, and is not a dump; name a new file")
