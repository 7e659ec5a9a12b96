"""What a client's open files share."""

from dataclasses import dataclass

from emberfs.chains.chunks import Chunks
from emberfs.client.batcher import Batcher
from emberfs.client.budget import WriteBudget
from emberfs.client.locks import Locks
from emberfs.client.read_ahead import SegmentPool
from emberfs.runtime import Clock
from emberfs.runtime.tasks import Tasks


@dataclass(frozen=True, slots=True)
class Context:
    clock: Clock
    tasks: Tasks
    batcher: Batcher
    chunks: Chunks
    write_budget: WriteBudget
    segments: SegmentPool
    locks: Locks
    timeout_seconds: float
