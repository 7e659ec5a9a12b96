"""What the parts of a storage service share: the engine, and what the manager last said."""

from collections import OrderedDict
from dataclasses import dataclass, field

from emberfs.chains.table import Table
from emberfs.net.rpc import Channels
from emberfs.proto.manager_pb2 import Routing
from emberfs.runtime import Runtime
from emberfs.runtime.tasks import Signal, Tasks
from emberfs.storage.engine import Engine
from emberfs.storage.pace import Pace

MAX_REMOVED = 65_536


class News(Signal):
    """A signal that is remembered, since its one listener is not always waiting."""

    unheard = False

    def notify(self) -> None:
        self.unheard = True
        super().notify()


@dataclass(slots=True)
class Node:
    runtime: Runtime
    engine: Engine
    channels: Channels
    table: Table = field(default_factory=lambda: Table(Routing()))
    lease_end: float = float("-inf")
    tight_disks: frozenset[int] = frozenset()
    move_pace: Pace = field(init=False)
    fence_version: int = 0
    session_horizon: int = 0
    live_sessions: frozenset[int] = frozenset()

    pending_keys: set[bytes] = field(default_factory=set)
    """Chunks whose index entries may be newer than what their chain has committed."""
    removed: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """The last contents that were removed here, which a late copy of a write must not bring back.
    Memory suffices: such a copy dies with its connection, or with its chain version."""
    committed: Signal = field(default_factory=Signal)
    rerouted: Signal = field(default_factory=Signal)
    news: News = field(default_factory=News)
    """Asks for a heartbeat before the next is due."""
    tasks: Tasks = field(default_factory=Tasks)

    read_bytes: int = 0
    resynced_bytes: int = 0
    repaired_chunks: int = 0
    _numbers: int = 0

    def __post_init__(self) -> None:
        self.move_pace = Pace(self.runtime.clock)

    def note_removed(self, content: int) -> None:
        self.removed[content] = None
        if len(self.removed) > MAX_REMOVED:
            self.removed.popitem(last=False)

    def has_lease(self) -> bool:
        return self.runtime.clock.monotonic() < self.lease_end

    def is_fenced(self, session: int) -> bool:
        return session < self.session_horizon and session not in self.live_sessions

    def next_number(self) -> int:
        """Higher than any that this disk has given out, also before a restart."""
        self._numbers += 1
        return self.engine.opening << 40 | self._numbers
