"""Reads a chunk from every disk, while it is being changed and right afterwards.

A client asks one replica, by a table that it keeps fresh, so it would seldom meet a replica that
answers when it should not. But any answer could have gone to some client, so all must be right.
"""

import asyncio

import numpy as np

from emberfs.chunk import RANGE, Outcome, chain_of
from emberfs.errors import RpcError
from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from emberfs.proto.storage_pb2 import ReadRequest
from tests.simulation.cluster import TOKEN, Process
from tests.simulation.history import Read

_ANSWERS = (Outcome.DATA, Outcome.HOLES, Outcome.ABSENT)
_PATIENCE_SECONDS = 0.1
_LONGEST_WATCH_SECONDS = 6.0


class Probe:
    """It has no host, so no partition separates it from anyone."""

    def __init__(self, cluster, history):
        self._cluster = cluster
        self._history = history
        self._scheduler = cluster.scheduler
        self._process = Process(cluster, "probe")
        self._channels = FrameChannels(self._process.runtime, TOKEN)

    def watch(self, change, content, offset):
        """For files that are never removed."""
        if self._scheduler.chance(self._cluster.plan.probing):
            self._process.spawn(self._watch, change, content, offset // content.chunk_bytes)

    async def _watch(self, change, content, index):
        plan, scheduler = self._cluster.plan, self._scheduler
        usual_seconds = 12 * plan.disk_seconds + 8 * plan.network_seconds
        await asyncio.sleep(scheduler.random.random() * usual_seconds)
        await self._read_everywhere(content, index)
        pause_seconds = usual_seconds / 2
        while not change.certain and scheduler.now < change.start + _LONGEST_WATCH_SECONDS:
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 0.1)
        await self._read_everywhere(content, index)

    async def _read_everywhere(self, content, index):
        """One after the other, so that each must be at least as new as the last."""
        scheduler, size = self._scheduler, content.chunk_bytes
        wanted = content.id, index, chain_of(content, index), content.epoch, 0, size
        request = ReadRequest(ranges=np.array([wanted], RANGE).tobytes())
        for host in scheduler.random.sample(self._cluster.storage, len(self._cluster.storage)):
            read = Read(content.id, index * size, who=f"probe {host.name}", start=scheduler.stamp())
            try:
                reply = await self._channels.call(
                    host.address, methods.READ, request, timeout_seconds=_PATIENCE_SECONDS
                )
            except RpcError:
                scheduler.note("probe: no answer")
                continue
            outcome = Outcome(reply.message.outcomes[0])
            scheduler.note(f"probe: {outcome.name.lower()}")
            if outcome in _ANSWERS:
                read.tags = self._history.tags_in(reply.payload, read.offset)
                self._history.add(read).finish(scheduler.stamp())
