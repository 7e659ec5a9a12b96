"""Checks a counter that clients read and then overwrite, each while it holds a lock."""

from dataclasses import dataclass

from tests.simulation.history import HOLE, Write


@dataclass(slots=True)
class Turn:
    """One holding of the lock."""

    who: str
    saw: int | None = None
    """The tag that it read, if its read succeeded."""
    write: Write | None = None


def violations(turns):
    """`turns` are in the order of their grants.

    A write that failed may count or not, but the next holder to read settles that for good.
    """
    possible = {HOLE}
    for number, turn in enumerate(turns):
        if turn.saw is not None:
            if turn.saw not in possible:
                recent = "".join(f"\n  {each}" for each in turns[max(number - 5, 0) : number + 1])
                return [f"the lock did not guard the counter: {turn.who} saw {turn.saw}{recent}"]
            possible = {turn.saw}
        if turn.write:
            possible = {turn.write.tag} | (set() if turn.write.certain else possible)
    return []
