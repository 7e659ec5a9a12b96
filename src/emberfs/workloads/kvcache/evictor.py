"""Keeps a cache within its capacity and its time to live.

The lease is a directory that bears its holder's name and carries the ledger. It is taken by a
rename, which only one rival can win, and after which the old holder cannot write the ledger. So
clocks decide only when an evictor is replaced, and never whether the account is right.
"""

import atexit
import heapq
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from secrets import token_hex
from typing import NamedTuple

from emberfs import Client, aio
from emberfs.errors import SetupError
from emberfs.workloads.kvcache.index import WINDOW_BLOCKS, log
from emberfs.workloads.kvcache.store import (
    BLOCK_NAME,
    CLAIM_NAME,
    VACANT,
    Ledger,
    Settings,
    Store,
    outcomes,
    raise_unless_absent,
)

LEASE_SECONDS = 10.0
RENEW_SECONDS = 1.0
TICK_SECONDS = 0.2
STANDBY_SECONDS = 1.0
ABANDONED_SECONDS = 60.0
RESCAN_SECONDS = 60.0
SCAN_SHARE = 0.05
"""Of the time, unless the candidates run out."""
MAX_CANDIDATES = 65_536
STOP_SECONDS = 5.0


class Candidate(NamedTuple):
    """Sorts in the order of eviction. Of blocks that were used together, the deepest goes first."""

    used_ns: int
    negative_depth: int
    name: str
    size_bytes: int


class Evictor:
    def __init__(self, fs: Client, store: Store) -> None:
        self._fs = fs
        self._store = store
        self._name = token_hex(16)
        self._process = os.getpid()
        self._turn = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._ledger = Ledger()
        self._candidates: list[Candidate] = []
        """The next to go is the last."""
        self._scanned_at = -math.inf
        self._scan_seconds = 0.0
        self._scan_was_cut = False
        self.leading = False

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def start(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="emberfs-evictor", daemon=True)
        atexit.register(self.stop)
        self._thread.start()

    def ask_to_stop(self) -> None:
        if not self.inherited:
            self._stopping.set()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._thread and not self.inherited:
            self._thread.join(STOP_SECONDS)

    def run_once(self) -> int:
        """A pass with a fresh scan. Returns the blocks removed: 0 if another holds the lease."""
        try:
            return self._pass(rescan=True)
        finally:
            if not self._thread:
                self._resign()

    def _serve(self) -> None:
        failing = False
        while not (self._stopping.is_set() or self._fs.closed):
            try:
                self._pass(rescan=False)
                failing = False
            except (OSError, SetupError) as error:
                if isinstance(error, PermissionError) and not self.leading:
                    break  # This user may only read.
                if not (failing or self._fs.closed):
                    log.warning("the KV cache in %r could not evict: %s", self._store.path, error)
                failing = True
            self._stopping.wait(TICK_SECONDS if self.leading else STANDBY_SECONDS)
        self._resign()
        atexit.unregister(self.stop)

    def _pass(self, *, rescan: bool) -> int:
        with self._turn:
            if not self._lead():
                return 0
            before = self._ledger.removed_blocks
            try:
                self._evict(self._fs.run_async(self._store.settings), rescan)
            except FileNotFoundError:
                self.leading = self._fs.run_async(self._store.ledger)[0] == self._name
                if self.leading:
                    raise
            return self._ledger.removed_blocks - before

    def _lead(self) -> bool:
        fs, store = self._fs, self._store
        holder, ledger = fs.run_async(store.ledger)
        if holder != self._name:
            self.leading = False
            if holder != VACANT and abs(time.time() - ledger.renewed_at) < LEASE_SECONDS:
                return False
            try:
                fs.rename(f"{store.leases}/{holder}", f"{store.leases}/{self._name}")
            except FileNotFoundError:
                return False
            holder, ledger = fs.run_async(store.ledger)
            self._candidates, self._scanned_at, ledger.renewed_at = [], -math.inf, 0.0
        self._ledger, self.leading = ledger, holder == self._name
        return self.leading

    def _resign(self) -> None:
        with self._turn, suppress(OSError):
            if self.leading:
                self.leading, leases = False, self._store.leases
                self._fs.rename(f"{leases}/{self._name}", f"{leases}/{VACANT}")

    def _evict(self, settings: Settings, rescan: bool) -> None:
        self._settle_claims()
        age_seconds = time.monotonic() - self._scanned_at
        wanted = self._excess_bytes(settings) > 0
        periodic = age_seconds > min(RESCAN_SECONDS, settings.lifetime_seconds / 2)
        if rescan or ((wanted or periodic) and age_seconds * SCAN_SHARE > self._scan_seconds):
            self._scan()
        progress = True
        while not self._stopping.is_set():
            if victims := self._victims(settings):
                progress |= self._fs.run_async(self._remove, victims)
                self._settle_claims(publish=True)
            elif (
                progress
                and not self._candidates
                and (self._excess_bytes(settings) > 0 or self._scan_was_cut)
            ):
                progress = False
                self._scan()
            else:
                break

    def _excess_bytes(self, settings: Settings) -> int:
        return self._ledger.used_bytes - (settings.capacity_bytes - settings.headroom_bytes)

    def _victims(self, settings: Settings) -> list[Candidate]:
        excess_bytes = self._excess_bytes(settings)
        expired_ns = (time.time() - settings.lifetime_seconds) * 1e9
        victims: list[Candidate] = []
        while self._candidates and len(victims) < 4 * WINDOW_BLOCKS:
            if excess_bytes <= 0 and self._candidates[-1].used_ns > expired_ns:
                break
            victims.append(self._candidates.pop())
            excess_bytes -= victims[-1].size_bytes
        return victims

    async def _remove(self, client: aio.Client, victims: list[Candidate]) -> bool:
        """Spares those that were used since the scan. Returns whether any went."""
        by_path = {f"{self._store.blocks}/{victim.name}": victim for victim in victims}
        found = await outcomes(map(client.lstat, by_path))
        raise_unless_absent(found)
        unused = [
            path
            for (path, victim), status in zip(by_path.items(), found, strict=True)
            if not isinstance(status, OSError) and status.st_mtime_ns == victim.used_ns
        ]
        results = await outcomes(map(client.remove, unused))
        raise_unless_absent(results)
        gone = [by_path[path] for path, error in zip(unused, results, strict=True) if not error]
        self._ledger.used_bytes -= sum(victim.size_bytes for victim in gone)
        self._ledger.removed_blocks += len(gone)
        if gone:
            self._ledger.idle_seconds = max(0.001, time.time() - gone[-1].used_ns / 1e9)
        return bool(gone)

    def _settle_claims(self, *, publish: bool = False) -> int:
        """Moves finished and abandoned claims into the ledger, and returns their bytes."""
        fs, now = self._fs, time.time()
        ended = {
            entry.path: int(match[1])
            for entry in fs.scandir(self._store.claims)
            if (match := CLAIM_NAME.fullmatch(entry.name))
            and entry.is_dir(follow_symlinks=False)
            and (match[2] or now - entry.stat().st_mtime > ABANDONED_SECONDS)
        }
        self._ledger.used_bytes += sum(ended.values())
        if publish or ended or abs(now - self._ledger.renewed_at) > RENEW_SECONDS:
            self._ledger.renewed_at = now
            fs.run_async(self._store.save_ledger, self._name, self._ledger)
        if ended:
            fs.run_async(_remove_trees, list(ended))
        return sum(ended.values())

    def _scan(self) -> None:
        """Counts anew, since claims overstate: two writers may store one block, or one may fail."""
        started, total_bytes = time.monotonic(), 0

        def blocks() -> Iterator[Candidate]:
            nonlocal total_bytes
            for entry in self._fs.scandir(self._store.blocks):
                if (match := BLOCK_NAME.fullmatch(entry.name)) and entry.is_file(
                    follow_symlinks=False
                ):
                    status = entry.stat()
                    total_bytes += status.st_size
                    yield Candidate(status.st_mtime_ns, -int(match[1]), entry.name, status.st_size)
                if abs(time.time() - self._ledger.renewed_at) > RENEW_SECONDS:
                    if self._stopping.is_set():
                        return
                    # Their blocks may lie behind the cursor.
                    total_bytes += self._settle_claims(publish=True)

        self._candidates = []
        oldest = heapq.nsmallest(MAX_CANDIDATES, blocks())
        if self._stopping.is_set():
            return
        self._candidates, self._scan_was_cut = oldest[::-1], len(oldest) == MAX_CANDIDATES
        self._scanned_at = time.monotonic()
        self._scan_seconds = self._scanned_at - started
        self._ledger.used_bytes, self._ledger.renewed_at = total_bytes, time.time()
        self._fs.run_async(self._store.save_ledger, self._name, self._ledger)


async def _remove_trees(client: aio.Client, paths: list[str]) -> None:
    raise_unless_absent(await outcomes(map(client.rmtree, paths)))
