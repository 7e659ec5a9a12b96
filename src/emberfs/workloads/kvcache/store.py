"""The stored format: a cache's directories, names and records.

Records are extended attributes, so that all but the blocks themselves works while a disk is away.
"""

import asyncio
import errno
import json
import math
import posixpath
import re
from collections.abc import Awaitable, Iterable
from dataclasses import asdict, dataclass
from secrets import token_hex
from typing import TypeVar

from emberfs import aio
from emberfs.errors import SetupError

T = TypeVar("T")

VERSION = 1
CHUNK_BYTES = 1 << 20
RECORD = "user.emberfs.kvcache"
VACANT = "vacant"
BLOCK_NAME = re.compile(r"(0|[1-9][0-9]{0,18})-[0-9a-f]{64}")
CLAIM_NAME = re.compile(r"[0-9a-f]{32}-([0-9]{1,19})(\.done)?")
_LEASE_NAME = re.compile(rf"[0-9a-f]{{32}}|{VACANT}")
_DRAFT_NAME = re.compile(r"\.kvcache-[0-9a-f]{32}")


@dataclass(frozen=True, slots=True)
class Settings:
    capacity_bytes: int
    ttl_seconds: float | None
    permissions: int

    @property
    def headroom_bytes(self) -> int:
        """What the evictor keeps free, and so the most that a writer may ask for at once."""
        return self.capacity_bytes // 10

    @property
    def lifetime_seconds(self) -> float:
        return self.ttl_seconds or math.inf


@dataclass(slots=True)
class Ledger:
    """The evictor's account. With the claims, it never understates what is stored."""

    used_bytes: int = 0
    removed_blocks: int = 0
    renewed_at: float = 0.0
    idle_seconds: float | None = None
    """How long the block that was last evicted had gone unused."""


class Store:
    def __init__(self, path: str) -> None:
        self.path = path
        self.home = posixpath.join(path, "kvcache")
        self.blocks = f"{self.home}/blocks"
        self.claims = f"{self.home}/claims"
        self.leases = f"{self.home}/evictor"

    def block_paths(self, keys: Iterable[bytes]) -> list[str]:
        return [f"{self.blocks}/{depth}-{key.hex()}" for depth, key in enumerate(keys)]

    async def settings(self, client: aio.Client) -> Settings:
        try:
            record = json.loads(await client.getxattr(self.home, RECORD))
            if (version := record.pop("version")) > VERSION:
                raise SetupError(
                    f"the KV cache in {self.path!r} has format {version}, and this emberfs reads "
                    f"up to {VERSION}; upgrade emberfs or use another directory"
                )
            return Settings(**record)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENODATA:
                raise
            raise SetupError(
                f"{self.home!r} exists but is not a KV cache; move it or use another directory"
            ) from None

    async def save_settings(self, client: aio.Client, settings: Settings) -> None:
        await client.setxattr(self.home, RECORD, _settings_record(settings))

    async def ledger(self, client: aio.Client) -> tuple[str, Ledger]:
        """With the name of the lease, which is its holder's."""
        for _ in range(8):
            for name in filter(_LEASE_NAME.fullmatch, await client.listdir(self.leases)):
                try:
                    record = await client.getxattr(f"{self.leases}/{name}", RECORD)
                except FileNotFoundError:  # It has just changed hands.
                    continue
                return name, Ledger(**json.loads(record))
        cause = "the KV cache has lost its ledger; remove the cache and open it anew"
        raise FileNotFoundError(errno.ENOENT, cause, self.home)

    async def save_ledger(self, client: aio.Client, holder: str, ledger: Ledger) -> None:
        """Raises FileNotFoundError for an evictor that has been replaced."""
        await client.setxattr(f"{self.leases}/{holder}", RECORD, _ledger_record(ledger))

    async def claimed(self, client: aio.Client) -> list[int]:
        names = await client.listdir(self.claims)
        return [int(match[1]) for match in map(CLAIM_NAME.fullmatch, names) if match]

    async def create(
        self, client: aio.Client, settings: Settings, replicas: int | None, group: int | None
    ) -> None:
        """Whole or not at all. It is no error if another process does so first."""
        await client.makedirs(self.path, exist_ok=True)
        draft = posixpath.join(self.path, f".kvcache-{token_hex(16)}")
        try:
            for name in ("", "/blocks", "/claims", "/evictor", f"/evictor/{VACANT}"):
                await client.mkdir(draft + name, 0o700)
                if group is not None:
                    await client.chown(draft + name, -1, group)
                await client.chmod(draft + name, directory_mode(settings))
            # One chain for each block, so that a lost disk costs few blocks, and removal one call.
            await client.set_layout(
                f"{draft}/claims", chunk_bytes=CHUNK_BYTES, stripe=1, replicas=replicas
            )
            await client.setxattr(f"{draft}/evictor/{VACANT}", RECORD, _ledger_record(Ledger()))
            await client.setxattr(draft, RECORD, _settings_record(settings))
            await client.rename(draft, self.home, overwrite=False)
        except OSError:
            await client.rmtree(draft, ignore_errors=True)
            if not await client.exists(self.home):
                raise
        else:
            async for entry in client.scandir(self.path):
                if _DRAFT_NAME.fullmatch(entry.name):
                    await outcomes([client.rmtree(entry.path)])


def directory_mode(settings: Settings) -> int:
    """Set-group-id, so that every member's blocks belong to the cache's group."""
    return 0o2000 | settings.permissions | (settings.permissions & 0o444) >> 2


async def outcomes(calls: Iterable[Awaitable[T]]) -> list[T | OSError]:
    """The calls share requests and commits."""
    found: list[T | OSError] = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException) and not isinstance(outcome, OSError):
            raise outcome
        found.append(outcome)
    return found


def raise_unless_absent(found: Iterable[object]) -> None:
    for outcome in found:
        if isinstance(outcome, OSError) and not isinstance(outcome, FileNotFoundError):
            raise outcome


def _settings_record(settings: Settings) -> bytes:
    return json.dumps({"version": VERSION, **asdict(settings)}).encode()


def _ledger_record(ledger: Ledger) -> bytes:
    return json.dumps(asdict(ledger)).encode()
