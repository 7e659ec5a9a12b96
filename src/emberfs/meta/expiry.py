"""Ends the sessions whose clients have gone silent, and fences ended ones on the chains."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from emberfs.chains.managers import Managers
from emberfs.kv.interface import Store, Transaction, decode_counter
from emberfs.meta import keys, lock_rows, sessions
from emberfs.meta.settings import MetaSettings
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Fence
from emberfs.proto.meta_records_pb2 import RenewalRecord
from emberfs.runtime import Clock

log = logging.getLogger(__name__)

CLOCK_RATE_MARGIN = 1.02
"""The client times the same lease on a clock that may run slower."""
_MANAGER_SECONDS = 5.0
_FORGOTTEN_PER_TRANSACTION = 500


@dataclass(slots=True)
class _Silence:
    renewals: int
    seconds: float = 0.0


class Expiry:
    """A silence is only what this server has itself watched, so no two clocks are compared.

    It began after the last renewal was sent, which is when the client's own count began.
    """

    def __init__(self, clock: Clock, store: Store, settings: MetaSettings) -> None:
        self._clock = clock
        self._store = store
        self._settings = settings
        self._silences: dict[int, _Silence] = {}
        self._watched_until: float | None = None

    async def watch(self) -> None:
        """One tick."""
        since, self._watched_until = self._watched_until, None
        renewals = await self._store.transact(self._look)
        now = self._watched_until = self._clock.monotonic()
        # A longer gap was a pause of this server or of the KV, in which nobody could renew.
        watched = 0.0 if since is None else min(now - since, 2 * self._settings.tick_seconds)

        earlier, self._silences = self._silences, {}
        overdue = []
        for session, record in renewals.items():
            silence = earlier.get(session)
            if silence and silence.renewals == record.renewals:
                silence.seconds += watched
            else:
                silence = _Silence(record.renewals)
            self._silences[session] = silence
            if silence.seconds > record.lease_seconds * CLOCK_RATE_MARGIN:
                overdue.append((session, record.renewals))
        for session, count in overdue:
            client = await self._store.transact(partial(_end_if_silent, session, count))
            if client is not None:
                log.warning("ended session %d of %r, which stopped renewing", session, client)

    async def _look(self, transaction: Transaction) -> dict[int, RenewalRecord]:
        late_seconds = 2 * self._settings.renew_seconds
        if any(silence.seconds > late_seconds for silence in self._silences.values()):
            # A KV that answers reads but takes no commit is silencing the clients itself.
            transaction.add(keys.PROBE, 1)
        return await sessions.renewals(transaction)


async def _end_if_silent(session: int, renewals: int, transaction: Transaction) -> str | None:
    stored = await transaction.get(keys.renewal(session))
    if stored is None or RenewalRecord.FromString(stored).renewals != renewals:
        return None
    return await sessions.end(transaction, session)


class Fencer:
    def __init__(self, store: Store, managers: Managers) -> None:
        self._store = store
        self._managers = managers
        self._drained_version = 0
        self._awaited: tuple[Fence, list[int]] | None = None

    async def publish(self) -> None:
        """One tick."""
        # The same fence is asked about until it has drained. While sessions keep ending, the
        # newest one never would have.
        if not self._awaited:
            version = await self._store.transact(lambda kv: kv.get(keys.FENCE_VERSION))
            if decode_counter(version) == self._drained_version:
                return
            self._awaited = await self._store.transact(sessions.fence)
        fence, ended = self._awaited
        if ended:
            reply = await self._managers.call(
                methods.SET_FENCE, fence, timeout_seconds=_MANAGER_SECONDS
            )
            if not reply.drained:
                return
        for start in range(0, len(ended), _FORGOTTEN_PER_TRANSACTION):
            some = ended[start : start + _FORGOTTEN_PER_TRANSACTION]
            while await self._store.transact(partial(lock_rows.release_some, ended=some)):
                await asyncio.sleep(0)
            await self._store.transact(partial(sessions.forget, ended=some))
        self._drained_version = fence.version
        self._awaited = None
