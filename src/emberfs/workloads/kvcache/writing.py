"""Blocks into the cache, within its capacity.

A writer first makes a claim: a directory whose name says how many bytes it will add. Only then does
it add up the claims and the ledger, so of two that race for the last room, one sees the other. It
writes inside its claim and renames whole blocks out of it. Removing a claim thus stops its writer.
"""

import asyncio
import random
import time
from collections.abc import Coroutine
from contextlib import suppress
from secrets import token_hex
from typing import Any

from emberfs import aio
from emberfs.workloads.kvcache.buffers import Blocks, spans
from emberfs.workloads.kvcache.index import PAUSE_SECONDS, Index
from emberfs.workloads.kvcache.store import directory_mode, outcomes

CLAIM_BYTES = 128 << 20
CLAIM_BLOCKS = 512
PIECE_BYTES = 16 << 20
MAX_CLAIMS = 4096
RETRY_SECONDS = 0.1


class Writer:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._store = index.store
        self._paused_until = 0.0
        self._abandoned: set[asyncio.Task[None]] = set()

    async def put(
        self, client: aio.Client, paths: list[str], skip: int, blocks: Blocks, wait_seconds: float
    ) -> int:
        """Stores from block `skip` on. Returns how many of those are cached, without a gap."""
        index, block_bytes = self._index, blocks.block_bytes
        ages = await index.ages(client, paths[skip:], block_bytes, past_gaps=True)
        settings = index.settings
        if block_bytes > settings.headroom_bytes:
            raise ValueError(
                f"a block of {block_bytes} bytes is over a tenth of the cache's capacity, "
                f"{settings.capacity_bytes} bytes; raise capacity_bytes or use smaller blocks"
            )
        # A longer prefix would only evict its own tail.
        del ages[
            max(0, (settings.capacity_bytes - settings.headroom_bytes) // block_bytes - skip) :
        ]
        missing = [number for number, age in enumerate(ages) if age is None]
        step = max(1, min(CLAIM_BLOCKS, min(CLAIM_BYTES, settings.headroom_bytes) // block_bytes))
        if index.needs_touch(ages):  # Now, or making room might evict this very prefix.
            await index.touch(client, paths[: skip + len(ages)])
        for first, end in spans(len(missing), step):
            group = {paths[skip + n]: blocks.run(n, n + 1) for n in missing[first:end]}
            try:
                if not await self._add(client, group, block_bytes, wait_seconds):
                    return missing[first]
            except OSError as error:
                index.tolerate(error, "store blocks")
                self._paused_until = time.monotonic() + PAUSE_SECONDS
                return missing[first]
            await index.touch(client, paths[: skip + missing[end - 1] + 1])
        return len(ages)

    async def _add(
        self,
        client: aio.Client,
        group: dict[str, memoryview],
        block_bytes: int,
        wait_seconds: float,
    ) -> bool:
        # Writes that hang would pile up, and take the client's budget from its other files.
        # Those of another loop are a parent process's.
        hanging = any(task.get_loop() is asyncio.get_running_loop() for task in self._abandoned)
        if hanging or time.monotonic() < self._paused_until:
            return False
        claim = await self._claim(client, len(group) * block_bytes, wait_seconds)
        if claim is None:
            return False
        index, permissions = self._index, self._index.settings.permissions
        drafts = [f"{claim}/{number}" for number in range(len(group))]
        views = list(group.values())
        try:
            for first, end in spans(len(group), max(1, PIECE_BYTES // block_bytes)):
                # Copied, since a write that is given up may still be reading its data.
                files = {drafts[n]: bytes(views[n]) for n in range(first, end)}
                await self._in_time(client.write_files(files, permissions=0o600), block_bytes)
            async with asyncio.timeout(index.timeout_seconds):
                # Apart from creation, which would apply this process's umask.
                shared = drafts if permissions != 0o600 else []
                _raise_any(await outcomes(client.chmod(draft, permissions) for draft in shared))
                _raise_any(await outcomes(map(client.rename, drafts, group)))
        finally:
            with suppress(OSError):  # The evictor clears it later all the same.
                async with asyncio.timeout(index.timeout_seconds):
                    await client.rename(claim, f"{claim}.done")
        for path in group:
            index.trust(path)
        return True

    async def _claim(self, client: aio.Client, size_bytes: int, wait_seconds: float) -> str | None:
        deadline = time.monotonic() + wait_seconds
        settings, waiting = self._index.settings, False
        while True:
            async with asyncio.timeout(self._index.timeout_seconds):
                # Waiting writers only look, so that their claims do not keep each other out.
                if not waiting or await self._fits(client, size_bytes):
                    claim = f"{self._store.claims}/{token_hex(16)}-{size_bytes}"
                    await client.mkdir(claim, 0o700)
                    if settings.permissions != 0o600:
                        await client.chmod(claim, directory_mode(settings))
                    if await self._fits(client, 0):
                        return claim
                    await client.rmdir(claim)
            waiting = True
            if (left_seconds := deadline - time.monotonic()) <= 0:
                return None
            await asyncio.sleep(min(left_seconds, RETRY_SECONDS * random.uniform(0.5, 1.5)))

    async def _fits(self, client: aio.Client, more_bytes: int) -> bool:
        # In this order, since the evictor enters a claim in the ledger before it removes it.
        claims = await self._store.claimed(client)
        _, ledger = await self._store.ledger(client)
        total_bytes = ledger.used_bytes + sum(claims) + more_bytes
        return len(claims) <= MAX_CLAIMS and total_bytes <= self._index.settings.capacity_bytes

    async def _in_time(self, write: Coroutine[Any, Any, None], block_bytes: int) -> None:
        """A late write is left to run. Cancelled, it would go on in the client, unseen."""
        task = asyncio.create_task(write)
        try:
            seconds = self._index.timeout_seconds * max(1, block_bytes / PIECE_BYTES)
            await asyncio.wait_for(asyncio.shield(task), seconds)
        finally:
            if not task.done():
                self._abandoned.add(task)
                task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._abandoned.discard(task)
        if not task.cancelled():
            task.exception()  # Its put has already warned, so asyncio need not.


def _raise_any(found: list[OSError | None]) -> None:
    for outcome in found:
        if outcome:
            raise outcome
