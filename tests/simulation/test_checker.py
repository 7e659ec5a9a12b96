import pytest

from tests.simulation.history import (
    GARBAGE,
    History,
    NameCall,
    Punch,
    Read,
    Size,
    Truncate,
    Write,
)
from tests.simulation.linearizability import violations

CELL = 16


def during(start, end=None):
    return {"start": start} if end is None else {"start": start, "end": end, "certain": True}


def write(tag, *when, at=0, cells=1, **more):
    return Write(1, at * CELL, cells * CELL, tag, **more, **during(*when))


def read(tags, *when):
    return Read(1, 0, tuple(tags), **during(*when))


def size(cells, *when):
    return Size(1, cells * CELL, **during(*when))


def cut(cells, *when):
    return Truncate(1, cells * CELL, **during(*when))


def call(kind, names, result, *when):
    return NameCall("/d", kind, *names, result=result, **during(*when))


def faults(events, logs=()):
    return violations(History(CELL, {1: 2 * CELL}, set(logs), list(events)))


ALLOWED = {
    "concurrent writes in either order": [write(1, 0, 3), write(2, 1, 2), read([1], 4, 5)],
    "an unanswered write that lands late": [write(1, 0), read([0], 1, 2), read([1], 3, 4)],
    "an unanswered write that never lands": [write(1, 0, 1), write(2, 2), read([1], 3, 4)],
    "a write seen in one of its two chunks": [write(1, 0, 9, cells=4), read([1, 1, 0, 0], 1, 2)],
    "a truncate that spares unsynced bytes": [write(1, 0), cut(0, 1, 2), read([1], 3, 4)],
    "an unanswered truncate": [write(1, 0, 1), cut(0, 2), read([1], 3, 4), size(0, 5, 6)],
    "a punch": [write(1, 0, 1, cells=2), Punch(1, 0, CELL, **during(2, 3)), read([0, 1], 4, 5)],
    "an unanswered create, seen later under a new name": [
        call("create", "a", None, 0),
        call("rename", "ab", None, 1, 2),
        call("list", "", (("b", 7),), 3, 4),
        call("stat", "a", "ENOENT", 5, 6),
    ],
}

FORBIDDEN = {
    "a stale read": [write(1, 0, 1), write(2, 2, 3), read([1], 4, 5)],
    "zeros for synced data": [write(1, 0, 1), read([0], 2, 3)],
    "a read that goes back": [write(1, 0, 9), read([1], 1, 2), read([0], 3, 4)],
    "a read from the future": [read([1], 0, 1), write(1, 2, 3)],
    "a torn chunk": [write(1, 0, 9, cells=2), read([1, 0], 1, 2)],
    "a write applied twice": [write(1, 0, 9), read([1], 1, 2), write(2, 3, 4), read([1], 5, 6)],
    "a handle's writes out of order": [
        write(1, 0, 3, followed_by=(2,)),
        write(2, 1, 3),
        read([1], 4, 5),
    ],
    "a write after its fence": [
        Write(1, 0, CELL, 1, start=0, end=1),
        read([0], 2, 3),
        read([1], 4, 5),
    ],
    "synced data that outlives a truncate": [write(1, 0, 1), cut(0, 2, 3), read([1], 4, 5)],
    "a truncate that cuts later data": [cut(0, 0, 1), write(1, 2, 3), read([0], 4, 5)],
    "garbage": [read([GARBAGE], 0, 1)],
    "another file's data": [read([5], 0, 1)],
    "a short size": [write(1, 0, 1), size(0, 2, 3)],
    "a size that outlives a truncate": [write(1, 0, 1), cut(0, 2, 3), size(1, 4, 5)],
    "a create that refuses itself": [call("create", "a", "EEXIST", 0, 1)],
    "a name that comes back": [
        call("create", "a", 7, 0, 1),
        call("remove", "a", None, 2, 3),
        call("stat", "a", 7, 4, 5),
    ],
    "a mutation after its session": [
        NameCall("/d", "create", "a", start=0, end=1),
        call("stat", "a", "ENOENT", 2, 3),
        call("stat", "a", 7, 4, 5),
    ],
}


@pytest.mark.parametrize("case", ALLOWED)
def test_allows(case):
    assert faults(ALLOWED[case]) == []


@pytest.mark.parametrize("case", FORBIDDEN)
def test_refuses(case):
    (fault,) = faults(FORBIDDEN[case])
    assert "gave up" not in fault


def test_refuses_a_length_ahead_of_the_data_in_a_log():
    events = [write(1, 0, 9), read([0], 1, 2)]
    assert not faults(events)
    assert faults(events, logs=[1])


def test_cells_tell_their_write_and_their_place():
    history = History(CELL)
    data = history.data_of(write(3, 0, at=1, cells=2)) + bytes(CELL)
    assert history.tags_in(data, CELL) == (3, 3, 0)
    assert history.tags_in(data, 0) == (GARBAGE, GARBAGE, 0)
