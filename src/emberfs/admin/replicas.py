"""Compares the serving replicas of a chain, a page of keys at a time."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from emberfs.admin.cluster import Cluster, MovedError
from emberfs.admin.report import Finding, Report
from emberfs.chunk import KEY, chain_bounds, key_after
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.storage_pb2 import ChunkList, ListRequest, RestoreRequest

MAX_RETRIES = 16
"""Of one page, whose chain is reconfigured each time."""

_Copy = tuple[bytes, int] | None
"""Version and digest; None if the replica has no such chunk. A damaged entry has no version."""


@dataclass(slots=True)
class _Listing:
    """What each replica has of one range of keys."""

    copies: dict[int, dict[bytes, _Copy]]
    pending: set[bytes]
    end: bytes

    def keys(self) -> list[bytes]:
        keys = {key for some in self.copies.values() for key in some if key < self.end}
        return sorted(key for key in keys if len(key) == KEY.size)

    def of(self, key: bytes) -> dict[int, _Copy]:
        return {disk: some.get(key) for disk, some in self.copies.items()}

    def is_known(self, key: bytes) -> bool:
        return any(copy and not _is_damaged(copy) for copy in self.of(key).values())

    def is_amiss(self, key: bytes) -> bool:
        copies = set(self.of(key).values())
        return key not in self.pending and (len(copies) > 1 or any(map(_is_damaged, copies)))


def report_absences(cluster: Cluster, report: Report) -> None:
    if not cluster.table.routes:
        report.add(Finding("unchecked", "the cluster has no chains yet"))
    for disk, count in cluster.absences().items():
        message = f"{cluster.name_of(disk)} does not serve {count} of its replicas"
        report.add(Finding("unchecked", message))


class Comparison:
    def __init__(self, cluster: Cluster, report: Report, chain: int) -> None:
        self.complete = True
        """Some replica has answered for every range of keys."""
        self._cluster = cluster
        self._report = report
        self._chain = chain
        self._route = cluster.route(chain)
        self._silent: set[int] = set()

    async def run(self, *, repair: bool, with_damaged: bool) -> AsyncIterator[list[bytes]]:
        """Yields the keys for which any replica has an intact entry."""
        begin, end = chain_bounds(self._chain)
        while begin < end:
            settled: set[bytes] = set()
            for _ in range(MAX_RETRIES):
                listing = await self._list(begin, end)
                if await self._compare(begin, listing, settled, repair, with_damaged):
                    break
            else:
                self._report.add(Finding("unchecked", f"chain {self._chain} keeps changing"))
            yield [key for key in listing.keys() if listing.is_known(key)]  # noqa: SIM118
            begin = listing.end

    async def _compare(
        self, begin: bytes, listing: _Listing, settled: set[bytes], repair: bool, with_damaged: bool
    ) -> bool:
        """False if the chain was reconfigured, so that what is not yet `settled` proves nothing."""
        keys, version = listing.keys(), self._route.version
        suspects = [key for key in keys if listing.is_amiss(key) and key not in settled]
        if not suspects:
            return True
        # Each replica is asked twice, and every other one in between. A version never comes back,
        # so an answer that is the same twice was the chain's all along.
        again = await self._list(begin, listing.end)
        amiss = {}
        for key in suspects:
            copies = listing.of(key) if key < again.end else await self._copies(key)
            later = again.of(key) if key < again.end else await self._copies(key)
            if copies and copies == later and key not in again.pending:
                amiss[key] = copies
        if amiss:
            await self._cluster.refresh()
        for key, copies in amiss.items():
            if self._is_outdated(version):
                return False
            if await self._settle(key, copies, repair, with_damaged, version):
                settled.add(key)
        return not self._is_outdated(version)

    def _is_outdated(self, version: int) -> bool:
        self._route = self._cluster.route(self._chain)
        return self._route.version != version

    async def count(self, content: int) -> int:
        """How many chunks the content has now."""
        begin, total = KEY.pack(self._chain, content, 0), 0
        end = key_after(KEY.pack(self._chain, content, (1 << 64) - 1))
        while begin < end:
            listing = await self._list(begin, end)
            total += len(listing.keys())
            begin = listing.end
        return total

    async def _list(self, begin: bytes, end: bytes) -> _Listing:
        while True:
            try:
                return await self._list_each(begin, end)
            except MovedError:
                await self._cluster.refresh()
                self._route = self._cluster.route(self._chain)

    async def _list_each(self, begin: bytes, end: bytes) -> _Listing:
        listing = _Listing({}, set(), end)
        for disk in [disk for disk in self._route.serving if disk not in self._silent]:
            request = ListRequest(
                chain=self._chain, begin=begin, end=listing.end, with_pending=True
            )
            try:
                reply: ChunkList = await self._cluster.ask_replica(
                    self._chain, disk, methods.LIST_CHUNKS, request
                )
            except RpcError as error:
                self._silent.add(disk)
                self._report.add(Finding("unchecked", f"chain {self._chain}: {error}"))
                continue
            listing.copies[disk] = {c.key: (c.version, c.digest) for c in reply.chunks}
            listing.pending.update(reply.pending)
            if reply.more:
                listing.end = key_after(reply.chunks[-1].key)
        self.complete &= bool(listing.copies)
        return listing

    async def _copies(self, key: bytes) -> dict[int, _Copy]:
        """Empty if the chunk is being updated, or is in order."""
        listing = await self._list(key, key_after(key))
        return listing.of(key) if listing.is_amiss(key) else {}

    async def _settle(
        self, key: bytes, copies: dict[int, _Copy], repair: bool, with_damaged: bool, version: int
    ) -> bool:
        """False if a reconfiguration got in the way of a repair."""
        name_of = self._cluster.name_of
        readable = {disk: copy for disk, copy in copies.items() if not _is_damaged(copy)}
        source = _trusted(readable)
        if source is None and len(set(readable.values())) > 1:
            message = f"differs on {' and '.join(map(name_of, readable))}, with no majority"
            self._report.add_chunk("replicas-differ", key, message)
        for disk, copy in copies.items():
            if disk not in readable and with_damaged:
                kind, message = "damaged-chunk", "has a damaged index entry"
            elif disk in readable and source is not None and copy != readable[source]:
                kind, message = "replicas-differ", "differs" if copy else "is missing"
            else:
                continue
            restored = repair and source is not None and await self._restore(key, disk, source)
            if repair and not restored and self._is_outdated(version):
                return False
            self._report.add_chunk(kind, key, f"{message} on {name_of(disk)}", repaired=restored)
        return True

    async def _restore(self, key: bytes, disk: int, source: int) -> bool:
        request = RestoreRequest(chain=self._chain, key=key, source=source)
        try:
            await self._cluster.ask_replica(self._chain, disk, methods.RESTORE, request, source)
        except (RpcError, MovedError):
            return False
        return True


def _is_damaged(copy: _Copy) -> bool:
    return copy is not None and not copy[0]


def _trusted(copies: dict[int, _Copy]) -> int | None:
    """A disk with the copy that most have. Damage can lose an entry but cannot make one, so
    replicas without the chunk have no vote against one that has it intact."""
    votes = Counter(copy for copy in copies.values() if copy)
    if not votes:
        # What is left is a damaged entry, such as one whose key has rotted into this one.
        return next(iter(copies)) if len(copies) > 1 else None
    best, count = votes.most_common(1)[0]
    if 2 * count <= votes.total():
        return None
    return next(disk for disk, copy in copies.items() if copy == best)
