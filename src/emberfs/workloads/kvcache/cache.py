"""The cache as its users see it."""

import math
import operator
import os
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from emberfs import Client, aio
from emberfs.errors import SetupError
from emberfs.workloads.kvcache import reading
from emberfs.workloads.kvcache.buffers import Blocks
from emberfs.workloads.kvcache.evictor import Evictor
from emberfs.workloads.kvcache.index import Index
from emberfs.workloads.kvcache.keys import Namespace, Tokens
from emberfs.workloads.kvcache.store import Settings, Store
from emberfs.workloads.kvcache.writing import Writer


@dataclass(frozen=True, slots=True)
class Usage:
    capacity_bytes: int
    used_bytes: int
    """At least what is stored, for one replica, with the room that puts have claimed."""
    removed_blocks: int
    """By all evictors, since the cache was made."""
    evicting: bool
    """Whether this object is the elected evictor."""


class KVCache:
    """Blocks of keys and values in the directory `path`, shared by all who open it.

    `capacity_bytes`, `ttl_seconds` and `replicas` replace the stored settings, for everybody; None
    keeps them. `permissions` and `group` are those of a new cache's blocks. A step that takes
    longer than `timeout` seconds is a miss or a skipped put. With `evict`, a thread stands for
    election as the evictor. Threads may share the object; it survives fork, and pickles.
    """

    def __init__(
        self,
        fs: Client,
        path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        *,
        capacity_bytes: int | None = None,
        ttl_seconds: float | None = None,
        replicas: int | None = None,
        permissions: int = 0o600,
        group: int | None = None,
        timeout: float = 2.0,
        evict: bool = True,
    ) -> None:
        if not isinstance(fs, Client):
            raise TypeError(f"fs is a {type(fs).__name__}; pass the result of emberfs.connect()")
        changes = _checked(capacity_bytes, ttl_seconds)
        if permissions & ~0o066 != 0o600:
            raise ValueError(f"permissions {permissions:#o} cannot be used; give 0o600 to 0o666")
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout is {timeout}; give a positive number of seconds")
        self._fs, self._evicts, self._closed = fs, evict, False
        self._store = Store(os.fsdecode(path))
        settings = fs.run_async(self._open, changes, replicas, permissions, group)
        self._index = Index(self._store, settings, timeout)
        self._writer = Writer(self._index)
        self._new_evictor()

    def lookup(self, namespace: Namespace, tokens: Tokens) -> int:
        """How many of the first tokens are cached. A later `get` may find fewer."""
        paths, _ = self._locate(namespace, tokens, 0)
        ages = self._fs.run_async(self._index.ages, paths, namespace.block_bytes)
        return len(ages) * namespace.block_tokens

    def get(self, namespace: Namespace, tokens: Tokens, out: Any, *, start: int = 0) -> int:
        """Reads the blocks from token `start` on, until one is missing or `out` is full.

        Returns the token at which they end. The rest of `out` is undefined.
        """
        paths, skip = self._locate(namespace, tokens, start)
        blocks = Blocks(out, namespace.block_bytes, writable=True)
        count = self._fs.run_async(reading.get, self._index, paths, skip, blocks)
        return (skip + count) * namespace.block_tokens

    def put(
        self,
        namespace: Namespace,
        tokens: Tokens,
        blocks: Any,
        *,
        start: int = 0,
        wait_seconds: float = 1.0,
    ) -> int:
        """Stores the whole blocks from token `start` on, unless they are there already.

        Returns the token up to which they are cached. That falls short if the cluster fails, or if
        the evictor makes no room for `wait_seconds`.
        """
        paths, skip = self._locate(namespace, tokens, start)
        given = Blocks(blocks, namespace.block_bytes, writable=False)
        if given.count != len(paths) - skip:
            raise ValueError(
                f"the tokens from {start} on make {len(paths) - skip} whole blocks, "
                f"but the data holds {given.count}; give one for each"
            )
        if not wait_seconds >= 0:
            raise ValueError(f"wait_seconds is {wait_seconds}; give 0 or more")
        count = self._fs.run_async(self._writer.put, paths, skip, given, wait_seconds)
        return (skip + count) * namespace.block_tokens

    def evict(self) -> int:
        """Removes what is due now, unless another is the evictor. Returns the number of blocks."""
        self._require_open()
        return self._evictor.run_once()

    def usage(self) -> Usage:
        self._require_open()
        return self._fs.run_async(self._usage)

    def close(self) -> None:
        """Hands eviction over to another process. The blocks stay, and the client stays open."""
        self._closed = True
        self._evictor.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<KVCache {self._store.path!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        reopen = partial(KVCache, timeout=self._index.timeout_seconds, evict=self._evicts)
        return reopen, (self._fs, self._store.path)

    async def _open(
        self,
        client: aio.Client,
        changes: dict[str, Any],
        replicas: int | None,
        permissions: int,
        group: int | None,
    ) -> Settings:
        store = self._store
        try:
            stored = await store.settings(client)
        except FileNotFoundError:
            if "capacity_bytes" not in changes:
                raise SetupError(
                    f"there is no KV cache in {store.path!r}; give capacity_bytes to make one"
                ) from None
            first = replace(Settings(0, None, permissions), **changes)
            await store.create(client, first, replicas, group)
            stored = await store.settings(client)
        if replicas is not None and replicas != (await client.layout(store.claims)).replicas:
            await client.set_layout(store.claims, replicas=replicas)
        if (settings := replace(stored, **changes)) != stored:
            await store.save_settings(client, settings)
        return settings

    async def _usage(self, client: aio.Client) -> Usage:
        settings, claims = await self._store.settings(client), await self._store.claimed(client)
        _, ledger = await self._store.ledger(client)
        used_bytes = ledger.used_bytes + sum(claims)
        return Usage(
            settings.capacity_bytes, used_bytes, ledger.removed_blocks, self._evictor.leading
        )

    def _locate(self, namespace: Namespace, tokens: Tokens, start: int) -> tuple[list[str], int]:
        self._require_open()
        keys = namespace.keys(tokens)
        skip, rest = divmod(operator.index(start), namespace.block_tokens)
        if rest or not 0 <= skip <= len(keys):
            raise ValueError(
                f"start is {start}; give a multiple of {namespace.block_tokens} within the tokens"
            )
        return self._store.block_paths(keys), skip

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"the KV cache in {self._store.path!r} is closed; open it again")
        if self._evictor.inherited:
            self._new_evictor()

    def _new_evictor(self) -> None:
        self._evictor = Evictor(self._fs, self._store)
        if self._evicts:
            self._evictor.start()
            weakref.finalize(self, self._evictor.ask_to_stop)


def _checked(capacity_bytes: int | None, ttl_seconds: float | None) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if capacity_bytes is not None:
        if not hasattr(capacity_bytes, "__index__") or not 0 < capacity_bytes < 1 << 63:
            raise ValueError(f"capacity_bytes is {capacity_bytes!r}; give a positive int")
        changes["capacity_bytes"] = operator.index(capacity_bytes)
    if ttl_seconds is not None:
        if not ttl_seconds > 0:
            raise ValueError(f"ttl_seconds is {ttl_seconds}; give a positive number or math.inf")
        changes["ttl_seconds"] = None if ttl_seconds == math.inf else float(ttl_seconds)
    return changes
