"""The writes to one chunk that will travel together."""

from bisect import bisect_left, bisect_right

from emberfs.net.rpc import Buffer

MERGE_BELOW_BYTES = 32 << 10
"""Smaller pieces are copied onto the end of their neighbour; larger ones are only referred to."""

Span = tuple[int, Buffer | int]
"""An offset in the chunk, and the data or the length of a hole."""


def length_of(data: Buffer | int) -> int:
    return data if isinstance(data, int) else len(data)


def _start(span: Span) -> int:
    return span[0]


def _end(span: Span) -> int:
    return span[0] + length_of(span[1])


def _part(span: Span, start: int, end: int) -> Span:
    offset, data = span
    if isinstance(data, int):
        return start, end - start
    return start, memoryview(data)[start - offset : end - offset]


def overlay(spans: list[Span], offset: int, data: memoryview | int) -> None:
    """Lays a later write over `spans`, which stay ordered and apart."""
    end = offset + length_of(data)
    first = bisect_right(spans, offset, key=_end)
    last = bisect_left(spans, end, key=_start)
    new: list[Span] = [(offset, data)]
    if not isinstance(data, int) and len(data) < MERGE_BELOW_BYTES:
        if first == last and first and _end(spans[first - 1]) == offset:
            before = spans[first - 1][1]
            if isinstance(before, bytearray):
                before.extend(data)
                return
        new = [(offset, bytearray(data))]
    if first < last:
        if _start(spans[first]) < offset:
            new.insert(0, _part(spans[first], _start(spans[first]), offset))
        if _end(spans[last - 1]) > end:
            new.append(_part(spans[last - 1], end, _end(spans[last - 1])))
    spans[first:last] = new
