"""Which locks exclude which, whose turn it is, and how ranges split and merge. No I/O."""

from collections.abc import Iterable, Sequence
from itertools import chain

from emberfs.proto.meta_pb2 import Lock

MAX_DEADLOCK_OWNERS = 16
"""How many owners the search for a cycle visits."""


class LockTable:
    """One file's flocks, or its locks on ranges. `waiting` is in the queue's order."""

    def __init__(
        self, exclusive: Sequence[Lock], shared: Sequence[Lock], waiting: Sequence[Lock]
    ) -> None:
        self._exclusive = exclusive
        self._shared = shared
        self._waiting = waiting
        self._waiting_exclusive = [lock for lock in waiting if lock.mode == Lock.EXCLUSIVE]
        self._positions = {(lock.session, lock.wait): at for at, lock in enumerate(waiting)}

    def position(self, session: int, wait: int) -> int | None:
        return self._positions.get((session, wait))

    def place_for(self, wanted: Lock) -> int:
        if (position := self.position(wanted.session, wanted.wait)) is not None:
            return self._waiting[position].place
        end = self._waiting[-1].place + 1 if self._waiting else 1
        return min(wanted.place or end, end) if wanted.wait else end

    def should_ask(self, session: int, wait: int, *, overtake: bool) -> bool:
        position = self.position(session, wait)
        return position is None or not self.obstacle(self._waiting[position], overtake=overtake)

    def held_against(self, wanted: Lock) -> Lock | None:
        return next(iter(self._held_against(wanted)), None)

    def obstacle(self, wanted: Lock, *, overtake: bool) -> Lock | None:
        """A lock that is held, or an earlier wait.

        A wait that nothing held blocks is as good as granted, so it is never overtaken.
        """
        if held := self.held_against(wanted):
            return held
        for earlier in self._waiting if wanted.mode == Lock.EXCLUSIVE else self._waiting_exclusive:
            if _rank(earlier) >= _rank(wanted):
                break
            if _excludes(earlier, wanted) and not (overtake and self.held_against(earlier)):
                return earlier
        return None

    def would_deadlock(self, wanted: Lock) -> bool:
        """Whether waiting would close a cycle of owners on this file."""
        waits = {_owner(lock): lock for lock in self._waiting}
        blocked = [wanted]
        for _ in range(MAX_DEADLOCK_OWNERS):
            if not blocked:
                break
            for held in self._held_against(blocked.pop()):
                if _owner(held) == _owner(wanted):
                    return True
                if wait := waits.pop(_owner(held), None):
                    blocked.append(wait)
        return False

    def _held_against(self, wanted: Lock) -> Iterable[Lock]:
        shared = self._shared if wanted.mode == Lock.EXCLUSIVE else ()
        return (held for held in chain(self._exclusive, shared) if _excludes(held, wanted))


def overlay(owned: Sequence[Lock], wanted: Lock) -> tuple[list[Lock], list[Lock]]:
    """An owner's locks once `wanted` is laid over them, and the parts that it replaced."""
    after, replaced = [], []
    start, end = wanted.start, wanted.end
    for lock in owned:
        if _overlap(lock, wanted):
            replaced.append(_part(lock, max(lock.start, wanted.start), min(lock.end, wanted.end)))
        if lock.mode == wanted.mode and lock.start <= wanted.end and wanted.start <= lock.end:
            start, end = min(start, lock.start), max(end, lock.end)
            continue
        if lock.start < wanted.start:
            after.append(_part(lock, lock.start, min(lock.end, wanted.start)))
        if lock.end > wanted.end:
            after.append(_part(lock, max(lock.start, wanted.end), lock.end))
    if wanted.mode != Lock.UNLOCKED:
        after.append(_part(wanted, start, end))
    return after, sorted(replaced, key=lambda lock: lock.start)


def _part(lock: Lock, start: int, end: int) -> Lock:
    part = Lock()
    part.CopyFrom(lock)
    part.start, part.end, part.wait, part.place = start, end, 0, 0
    return part


def _rank(lock: Lock) -> tuple[int, int, int]:
    return lock.place, lock.session, lock.wait


def _owner(lock: Lock) -> tuple[int, int]:
    return lock.session, lock.owner


def _overlap(one: Lock, other: Lock) -> bool:
    return one.start < other.end and other.start < one.end


def _excludes(one: Lock, other: Lock) -> bool:
    return (
        _overlap(one, other)
        and Lock.EXCLUSIVE in (one.mode, other.mode)
        and _owner(one) != _owner(other)
    )
