"""Clients' sessions, as stored: live, then ended, then forgotten once the chains fence them."""

import struct
from collections.abc import Sequence

from emberfs.errors import RpcError
from emberfs.kv.interface import Transaction, decode_counter, encode_counter
from emberfs.meta import keys
from emberfs.meta.settings import MetaSettings
from emberfs.proto.common_pb2 import Code, Fence
from emberfs.proto.meta_pb2 import Renewal, SessionLease
from emberfs.proto.meta_records_pb2 import RenewalRecord, SessionRecord

MAX_SESSIONS = 65536
MAX_HELD = 500_000
"""Open files per session."""
_MAX_CLIENT_CHARACTERS = 200
_HELD_PER_PART = 10_000


def expired(session: int) -> RpcError:
    return RpcError(Code.SESSION_EXPIRED, f"session {session} has ended; open the file again")


async def open_session(
    transaction: Transaction, settings: MetaSettings, client: str, token: int
) -> SessionLease | None:
    """None if there are too many."""
    number, round_ = map(
        decode_counter, await transaction.get_many((keys.NEXT_SESSION, keys.ROUND))
    )
    if decode_counter(await transaction.get(keys.SESSION_COUNT, snapshot=True)) >= MAX_SESSIONS:
        return None
    transaction.set(keys.NEXT_SESSION, encode_counter(number + 1))
    transaction.add(keys.SESSION_COUNT, 1)
    record = SessionRecord(client=client[:_MAX_CLIENT_CHARACTERS], token=token)
    transaction.set(keys.session(number), record.SerializeToString())
    # It opened nothing before this round, so it has nothing to report for it.
    renewal = RenewalRecord(round=round_, lease_seconds=settings.session_seconds)
    transaction.set(keys.renewal(number), renewal.SerializeToString())
    return _lease(settings, number, round_)


async def renew(transaction: Transaction, settings: MetaSettings, request: Renewal) -> SessionLease:
    session = request.session
    if len(request.held) > MAX_HELD:
        raise RpcError(
            Code.INVALID,
            f"a client holds at most {MAX_HELD} files, not {len(request.held)}; close some",
        )
    if not await live(transaction, session):
        raise expired(session)
    record = RenewalRecord.FromString(await transaction.get(keys.renewal(session)) or b"")
    round_ = decode_counter(await transaction.get(keys.ROUND, snapshot=True))
    # A late or repeated renewal also gets a lease, so it too must restart the count.
    record.renewals += 1
    record.lease_seconds = max(record.lease_seconds, settings.session_seconds)
    if request.sequence > record.sequence or record.renewals == 1:
        record.sequence = request.sequence
        record.round = min(request.round, round_)
        await _store_held(transaction, session, request.held)
    if request.finished_below > record.finished_below:
        transaction.clear(keys.floor(session, record.finished_below))
        transaction.set(keys.floor(session, request.finished_below), b"")
        transaction.clear_range(
            keys.result(session, record.finished_below),
            keys.result(session, request.finished_below),
        )
        record.finished_below = request.finished_below
    transaction.set(keys.renewal(session), record.SerializeToString())
    return _lease(settings, session, round_)


async def _store_held(transaction: Transaction, session: int, held: Sequence[int]) -> None:
    parts: list[tuple[bytes, bytes]] = []
    for start in range(0, len(held), _HELD_PER_PART):
        part = held[start : start + _HELD_PER_PART]
        parts.append((keys.held(session, len(parts)), struct.pack(f"<{len(part)}Q", *part)))
    bounds = keys.siblings(keys.held(session, 0))
    if parts != await keys.scan(transaction, bounds):
        transaction.clear_range(*bounds)
        for key, value in parts:
            transaction.set(key, value)


async def end(transaction: Transaction, session: int) -> str | None:
    """Returns who its client was, unless it had ended already."""
    if not (record := await live(transaction, session)):
        return None
    record.ended = True
    transaction.set(keys.session(session), record.SerializeToString())
    transaction.add(keys.FENCE_VERSION, 1)
    return record.client


async def forget(transaction: Transaction, ended: Sequence[int]) -> None:
    """For sessions that the chains have fenced and drained. This is what releases their holds."""
    records = await transaction.get_many([keys.session(session) for session in ended])
    for session, record in zip(ended, records, strict=True):
        if record is not None:
            transaction.add(keys.SESSION_COUNT, -1)
            transaction.clear(keys.session(session))
            transaction.clear(keys.renewal(session))
            for key in keys.held(session, 0), keys.result(session, 0), keys.floor(session, 0):
                transaction.clear_range(*keys.siblings(key))


async def floor_above(transaction: Transaction, session: int, request_id: int) -> int | None:
    """The session's `finished_below` if that is above this id, else 0. None if it has ended."""
    if not await live(transaction, session):
        return None
    marks = await transaction.range(*keys.siblings_after(keys.floor(session, request_id)), limit=1)
    return keys.second_number(marks[0][0]) if marks else 0


async def renewals(transaction: Transaction) -> dict[int, RenewalRecord]:
    """Of every session that is not yet forgotten."""
    rows = await keys.scan(transaction, keys.RENEWALS)
    return {keys.first_number(key): RenewalRecord.FromString(value) for key, value in rows}


async def held_inodes(transaction: Transaction) -> set[int]:
    held: set[int] = set()
    for _, value in await keys.scan(transaction, keys.HELD):
        held.update(struct.unpack(f"<{len(value) // 8}Q", value))
    return held


async def fence(transaction: Transaction) -> tuple[Fence, list[int]]:
    """The fence, and the ended sessions that wait for it.

    Two fences of one version differ only in sessions opened between them, which both let write.
    """
    version, horizon = map(
        decode_counter, await transaction.get_many((keys.FENCE_VERSION, keys.NEXT_SESSION))
    )
    living: list[int] = []
    ended: list[int] = []
    for key, value in await keys.scan(transaction, keys.SESSIONS):
        (ended if SessionRecord.FromString(value).ended else living).append(keys.first_number(key))
    return Fence(version=version, horizon=horizon, live=living), ended


async def live(
    transaction: Transaction, session: int, *, snapshot: bool = False
) -> SessionRecord | None:
    stored = await transaction.get(keys.session(session), snapshot=snapshot)
    record = None if stored is None else SessionRecord.FromString(stored)
    return None if record is None or record.ended else record


def _lease(settings: MetaSettings, session: int, round_: int) -> SessionLease:
    return SessionLease(
        session=session,
        lease_seconds=settings.session_seconds,
        renew_seconds=settings.renew_seconds,
        round=round_,
    )
