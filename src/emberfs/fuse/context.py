"""What a mount's handlers share."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from emberfs.client.core import Core
from emberfs.client.lookups import Sighting
from emberfs.fuse.dispatch import Dispatcher
from emberfs.fuse.fifos import Fifos
from emberfs.fuse.pages import Pages
from emberfs.fuse.views import Views

ATTRIBUTE_SECONDS = 1.0
SAME_CALL_SECONDS = 0.1


class Sightings:
    """Each thread's last LOOKUP, which the OPEN of the same system call need not repeat."""

    def __init__(self) -> None:
        self._by_thread: OrderedDict[int, tuple[Sighting, float]] = OrderedDict()

    def note(self, thread: int, sighting: Sighting) -> None:
        if not thread:  # All threads outside our pid namespace look like thread 0.
            return
        noted, now = self._by_thread, time.monotonic()
        noted[thread] = (sighting, now)
        noted.move_to_end(thread)
        while next(iter(noted.values()))[1] < now - SAME_CALL_SECONDS:
            noted.popitem(last=False)

    def forget(self, thread: int) -> None:
        self._by_thread.pop(thread, None)

    def take(self, thread: int, inode_id: int) -> Sighting | None:
        if noted := self._by_thread.pop(thread, None):
            sighting, when = noted
            if sighting.inode.id == inode_id and time.monotonic() - when < SAME_CALL_SECONDS:
                return sighting
        return None


@dataclass(frozen=True, slots=True)
class Context:
    core: Core
    dispatcher: Dispatcher
    pages: Pages
    name_seconds: float
    stat_seconds: float
    sightings: Sightings = field(default_factory=Sightings)
    fifos: Fifos = field(default_factory=Fifos)
    views: Views = field(default_factory=Views)
