"""Which blocks are there, and when each was last used."""

import asyncio
import errno
import logging
import math
import stat
import time
from collections.abc import Sequence

from emberfs import aio
from emberfs.workloads.kvcache.store import Settings, Store, outcomes, raise_unless_absent

log = logging.getLogger("emberfs.kvcache")

WINDOW_BLOCKS = 256
"""As many calls as share a request."""
REFRESH_SECONDS = 1.0
MAX_TOUCH_SECONDS = 30.0
PAUSE_SECONDS = 5.0
SHUN_SECONDS = 30.0
MAX_SHUNNED_BLOCKS = 65_536


class Index:
    """One process's view. Only the client's thread changes it."""

    def __init__(self, store: Store, settings: Settings, timeout_seconds: float) -> None:
        self.store = store
        self.settings = settings
        self.timeout_seconds = timeout_seconds
        self.paused_until = -math.inf
        self._idle_seconds = math.inf
        self._refreshed_at = -math.inf
        self._warned_at = -math.inf
        self._shunned: dict[str, float] = {}

    async def ages(
        self, client: aio.Client, paths: Sequence[str], block_bytes: int, *, past_gaps: bool = False
    ) -> list[float | None]:
        """Seconds since each block's last use, or None for a miss. It may stop at the first."""
        ages: list[float | None] = []
        try:
            while len(ages) < len(paths) and time.monotonic() >= self.paused_until:
                # Most prompts end or miss early, so the first window is the smallest.
                some = paths[len(ages) : len(ages) + WINDOW_BLOCKS * (4 if ages else 1)]
                async with asyncio.timeout(self.timeout_seconds):
                    await self._refresh(client)
                    found = await outcomes(map(client.lstat, some))
                raise_unless_absent(found)
                now = time.time()
                for path, status in zip(some, found, strict=True):
                    if (
                        not isinstance(status, OSError)
                        and stat.S_ISREG(status.st_mode)
                        and status.st_size == block_bytes
                        and now - status.st_mtime < self.settings.lifetime_seconds
                        and self._shunned.get(path, -math.inf) < time.monotonic()
                    ):
                        ages.append(now - status.st_mtime)
                    elif past_gaps:
                        ages.append(None)
                    else:
                        return ages
        except OSError as error:
            self.tolerate(error, "look up blocks")
            self.paused_until = time.monotonic() + PAUSE_SECONDS
        return ages

    def needs_touch(self, ages: Sequence[float | None]) -> bool:
        """Rarely, since it costs a commit; but well before expiry or eviction would come."""
        limit = min(MAX_TOUCH_SECONDS, self.settings.lifetime_seconds / 8, self._idle_seconds / 4)
        return any(age is not None and age > limit for age in ages)

    async def touch(self, client: aio.Client, paths: Sequence[str]) -> None:
        """From tail to head, so that no block looks older than one that needs it."""
        try:
            for end in range(len(paths), 0, -WINDOW_BLOCKS):
                some = paths[max(0, end - WINDOW_BLOCKS) : end]
                # Refusals are dropped: a user who may only read keeps nothing alive.
                async with asyncio.timeout(self.timeout_seconds):
                    await outcomes(map(client.utime, reversed(some)))
        except TimeoutError as error:
            self.tolerate(error, "mark blocks as used")

    def shun(self, paths: Sequence[str]) -> None:
        """These count as misses for a while, so no get waits again, and a put replaces them."""
        if len(self._shunned) + len(paths) > MAX_SHUNNED_BLOCKS:
            self._shunned.clear()
        self._shunned.update(dict.fromkeys(paths, time.monotonic() + SHUN_SECONDS))

    def trust(self, path: str) -> None:
        self._shunned.pop(path, None)

    def tolerate(self, error: OSError, action: str) -> None:
        """Inference goes on without the cache, unless the error is the caller's to mend."""
        if isinstance(error, PermissionError) or error.errno == errno.ENOTCONN:
            raise error
        if time.monotonic() - self._warned_at > SHUN_SECONDS:
            self._warned_at = time.monotonic()
            cause = str(error) or f"no answer in {self.timeout_seconds:g} s; see `emberfs status`"
            log.warning("the KV cache in %r could not %s: %s", self.store.path, action, cause)

    async def _refresh(self, client: aio.Client) -> None:
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self.settings = await self.store.settings(client)
            _, ledger = await self.store.ledger(client)
            self._idle_seconds = ledger.idle_seconds or math.inf
            self._refreshed_at = time.monotonic()
