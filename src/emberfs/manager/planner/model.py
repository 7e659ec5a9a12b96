"""What the planner is told, and what it answers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Disk:
    id: int
    host: str
    rack: str
    """Empty if none was given."""
    capacity_bytes: int
    accepts: bool
    """It is up and may be given replicas."""
    must_leave: bool
    """It is draining or lost. A disk with neither flag is briefly down, and keeps what it has."""


@dataclass(frozen=True, slots=True)
class Placed:
    chain: int
    disks: tuple[int, ...]
    """Head first, as they will be once a running move ends."""
    size_bytes: int
    """Of one replica."""


@dataclass(frozen=True, slots=True)
class Step:
    """The move of one replica."""

    chain: int
    source: int
    target: int
    reason: int
    """A `Move.Reason`: DRAIN whenever the source must leave, else SPREAD or BALANCE."""


@dataclass(frozen=True, slots=True)
class Stuck:
    """A replica that must leave its disk and has nowhere to go."""

    chain: int
    disk: int
    cause: Literal["disks", "space"]


@dataclass(frozen=True, slots=True)
class Plan:
    moves: list[Step]
    """The most urgent first, but they may run in any order."""
    new_chains: list[tuple[int, ...]]
    stuck: list[Stuck]
