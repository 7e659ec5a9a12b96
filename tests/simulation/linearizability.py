"""Checks a History against what users are promised. `violations` is the way in.

Each chunk and each directory is an object of its own, for which a search in the manner of Wing and
Gong looks for an order of the calls that respects real time and explains every result. Durability
needs no rule of its own: end the history by reading everything.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.simulation.history import (
    GARBAGE,
    HOLE,
    Event,
    NameCall,
    Punch,
    Read,
    Size,
    Truncate,
    Write,
)

MAX_STATES = 300_000
"""For one object, beyond one for each call. Giving up is reported, and never taken for a pass."""
_SHOWN_CALLS = 14


def violations(history):
    """One text for each broken promise."""
    files, directories = defaultdict(list), defaultdict(list)
    for event in history.events:
        if isinstance(event, NameCall):
            directories[event.directory].append(event)
        elif event.certain or not isinstance(event, Read | Size):
            files[event.file].append(event)
    found = []
    for file, events in files.items():
        faults = [*_foreign_cells(history, file, events), *_wrong_sizes(events)]
        found += [f"file {file}: {fault}" for fault in faults or _chunks(history, file, events)]
    for directory, calls in directories.items():
        if fault := _search(_name_steps(calls), ()):
            found.append(f"names in {directory}: {fault}")
    return found


# The search


@dataclass(slots=True, eq=False)
class _Step:
    event: Event
    apply: Callable
    """From a state to the states that may follow; none if the call cannot happen in it."""
    certain: bool
    end: float
    only_looks: bool = False
    sees: tuple = ()
    """Pairs of a position in the state and a value that, once it has gone, never comes back."""


def _search(steps, initial):
    """Returns what is wrong, if anything. Sets of steps are bit masks."""
    required = sorted((s for s in steps if s.certain), key=lambda s: s.event.start)
    steps = required + [s for s in steps if not s.certain]
    goal = (1 << len(required)) - 1
    witnesses = defaultdict(int)
    for number, step in enumerate(required):
        for seen in step.sees:
            witnesses[seen] |= 1 << number

    def moves(done, state):
        ready, deadline = [], math.inf
        for number in range((~done & (done + 1)).bit_length() - 1, len(required)):
            step = required[number]
            if step.event.start > deadline:
                break
            if not done >> number & 1:
                ready.append(number)
                deadline = min(deadline, step.end)
        for number in ready:
            # A look that fits now loses nothing by being taken now.
            if steps[number].only_looks and state in steps[number].apply(state):
                yield done | 1 << number, state
                return
        ready.sort(key=lambda number: steps[number].end)
        for number in range(len(required), len(steps)):
            step = steps[number]
            if not done >> number & 1 and step.event.start <= deadline:
                ready.append(number)
        for number in ready:
            step = steps[number]
            if not step.certain and any(
                done >> later & 1 for later in range(begun_after[number], len(required))
            ):
                continue
            for after in step.apply(state):
                if (step.certain or after != state) and not loses_a_sight(done, state, after):
                    yield done | 1 << number, after

    def loses_a_sight(done, state, after):
        return witnesses and any(
            old != new and witnesses.get((at, old), 0) & ~done
            for at, (old, new) in enumerate(zip(state, after, strict=True))
        )

    begun_after = {
        number: sum(other.event.start <= steps[number].end for other in required)
        for number in range(len(required), len(steps))
    }
    # Of two ways to a state, the one that used up fewer uncertain steps is the better.
    visited = defaultdict(list)
    stack, furthest, states = [iter([(0, initial)])], (0, initial), 0
    while stack:
        for done, state in stack[-1]:
            settled, used = done & goal, done >> len(required)
            if settled == goal:
                return None
            ways = visited[settled, state]
            if any(way & used == way for way in ways):
                continue
            ways.append(used)
            if (states := states + 1) > MAX_STATES + len(steps):
                return "the search gave up\n" + _explain(steps, *furthest)
            if settled.bit_count() > (furthest[0] & goal).bit_count():
                furthest = done, state
            stack.append(moves(done, state))
            break
        else:
            stack.pop()
    return "not linearizable\n" + _explain(steps, *furthest)


def _explain(steps, done, state):
    left = [s for number, s in enumerate(steps) if not done >> number & 1]
    stuck = min((s for s in left if s.certain), key=lambda s: s.end)
    taken = sorted((s for s in steps if s not in left), key=lambda s: s.event.start)
    left.sort(key=lambda s: s.event.start)
    lines = [f"  done   {s.event}" for s in taken[-_SHOWN_CALLS // 2 :]]
    lines.append(f"  state  {state}")
    lines.append(f"  stuck  {stuck.event}")
    lines += [f"  left   {s.event}" for s in left[:_SHOWN_CALLS] if s is not stuck]
    return "\n".join(lines)


# File data


def _foreign_cells(history, file, events):
    writes = {e.tag: e for e in events if isinstance(e, Write)}
    for read in (e for e in events if isinstance(e, Read)):
        for at, tag in enumerate(read.tags):
            offset = read.offset + at * history.cell_bytes
            write = writes.get(tag)
            if tag == HOLE and file in history.logs:
                yield f"zeros at {offset}, within the length of an append-only file: {read}"
            elif tag == GARBAGE:
                yield f"garbage at {offset}: {read}"
            elif tag != HOLE and not (write and 0 <= offset - write.offset < write.length):
                yield f"another file's data at {offset}: {read}"
            else:
                continue
            break


def _wrong_sizes(events):
    truncates = [e for e in events if isinstance(e, Truncate)]
    reaches = [(e, e.offset + e.length) for e in events if isinstance(e, Write)]
    reaches += [(e, e.size) for e in truncates]
    # For each, the earliest moment at which it may have been cut, and one by which it surely was.
    spans = []
    for event, reach in reaches:
        cuts = [t for t in truncates if t.size < reach]
        maybe = min((t.start for t in cuts if _latest(t) >= event.start), default=math.inf)
        surely = min((_latest(t) for t in cuts if t.start > _latest(event)), default=math.inf)
        spans.append((event, reach, maybe, surely))
    for seen in (e for e in events if isinstance(e, Size)):
        justified = not seen.size
        for event, reach, maybe, surely in spans:
            if reach > seen.size and _latest(event) < seen.start and seen.end < maybe:
                yield f"the size is short of what was acknowledged: {seen} after {event}"
                break
            justified |= reach >= seen.size and event.start <= seen.end and seen.start <= surely
        else:
            if not justified:
                yield f"nothing explains so large a size: {seen}"


def _latest(event):
    return event.end if event.certain else math.inf


def _chunks(history, file, events):
    cell, cells = history.cell_bytes, history.chunk_bytes[file] // history.cell_bytes
    synced_at = {e.tag: e.end for e in events if isinstance(e, Write) and e.certain}
    parts = defaultdict(list)
    for event in events:
        if isinstance(event, Read | Write | Punch):
            first = event.offset // cell
            end = first + (len(event.tags) if isinstance(event, Read) else event.length // cell)
            for index in range(first // cells, -(-end // cells) if end > first else 0):
                low, high = max(first - index * cells, 0), min(end - index * cells, cells)
                parts[index].append((event, low, high, index * cells - first))
    for event in events:
        if isinstance(event, Truncate):
            for index, chunk in parts.items():
                if (low := max(event.size // cell - index * cells, 0)) < cells:
                    chunk.append((event, low, cells, 0))
    for index, chunk in sorted(parts.items()):
        if fault := _search(_chunk_steps(chunk, synced_at), (HOLE,) * cells):
            yield f"chunk {index}: {fault}"


def _chunk_steps(parts, synced_at):
    steps, first_seen = [], {}
    for event, low, high, shift in parts:
        if isinstance(event, Read):
            tags = event.tags[low + shift : high + shift]
            sees = tuple((at, tag) for at, tag in enumerate(tags, low) if tag != HOLE)
            steps.append(_Step(event, partial(_read, low, tags), True, event.end, True, sees))
            for tag in tags:
                first_seen[tag] = min(first_seen.get(tag, math.inf), event.end)
    for event, low, high, _ in parts:
        if isinstance(event, Write):
            # An uncertain write has happened if it was seen, and otherwise explains nothing.
            if event.certain or event.tag in first_seen:
                end = max(min(event.end, first_seen.get(event.tag, math.inf)), event.start)
                steps.append(_Step(event, partial(_write, event, low, high), True, end))
        elif not isinstance(event, Read):
            apply = partial(_clear, synced_at, event.start, low, high)
            steps.append(_Step(event, apply, event.certain, event.end))
    return steps


def _read(low, tags, state):
    return [state] if state[low : low + len(tags)] == tags else []


def _write(write, low, high, state):
    if any(tag in state for tag in write.followed_by):
        return []
    return [state[:low] + (write.tag,) * (high - low) + state[high:]]


def _clear(synced_at, start, low, high, state):
    """Punches and truncates go by the published size, which unsynced bytes may lie beyond."""
    states = {}
    for end in range(high, low - 1, -1):
        states[state[:low] + (HOLE,) * (end - low) + state[end:]] = None
        if end > low and synced_at.get(state[end - 1], math.inf) < start:
            break
    return list(states)


# Names. A state is a sorted tuple of (name, id); an id below 0 stands for one not yet seen.


def _name_steps(calls):
    known = {c.result for c in calls if c.kind == "create" and c.certain}
    steps = []
    for number, call in enumerate(calls, 1):
        looks = call.kind in ("stat", "list") or isinstance(call.result, str)
        if call.certain or not looks:
            apply = partial(_call, call, -number, known)
            steps.append(_Step(call, apply, call.certain, call.end, looks))
    return steps


def _call(call, unseen_id, known, state):
    names = dict(state)
    if call.kind == "list":
        if list(names) != [name for name, _ in call.result]:
            return []
        return _identify(state, call.result, known)
    error = _error(call, names)
    if error or isinstance(call.result, str):
        return [state] if error == call.result else []
    if call.kind == "stat":
        return _identify(state, [(call.name, call.result)], known)
    if call.kind == "create":
        names[call.name] = call.result if call.certain else unseen_id
    elif call.kind == "remove":
        del names[call.name]
    elif call.kind == "link":
        names[call.other] = names[call.name]
    elif call.kind == "exchange":
        names[call.name], names[call.other] = names[call.other], names[call.name]
    elif names[call.name] != names.get(call.other):
        names[call.other] = names.pop(call.name)
    return [tuple(sorted(names.items()))]


def _error(call, names):
    if call.kind == "create":
        return "EEXIST" if call.name in names else None
    if call.name not in names or (call.kind == "exchange" and call.other not in names):
        return "ENOENT"
    return "EEXIST" if call.kind in ("link", "rename_no_replace") and call.other in names else None


def _identify(state, sightings, known):
    for name, seen in sightings:
        names = dict(state)
        if names[name] != seen:
            if names[name] > 0 or seen in known or seen in names.values():
                return []
            state = tuple((each, seen if id_ == names[name] else id_) for each, id_ in state)
    return [state]
