"""The newest that meta has said about an open file."""

import asyncio
import errno
from collections.abc import Callable

from emberfs.chains.small_reads import Place, place_of
from emberfs.client.context import Context
from emberfs.client.failures import failure, os_error
from emberfs.client.session import Session
from emberfs.proto.meta_pb2 import Caller, Inode, Location, Open, Operation, Widen


def version_of(inode: Inode) -> tuple[int, int]:
    return inode.content.epoch, inode.data_version


class Record:
    def __init__(
        self,
        context: Context,
        session: Session,
        caller: Caller,
        inode: Inode,
        on_change: Callable[[], None],
    ) -> None:
        self.session = session
        self.inode = inode
        self.seen_at = context.clock.monotonic()
        self._place: Place | None = None
        self._context = context
        self._caller = caller
        self._on_change = on_change
        self._widening = asyncio.Lock()
        self._widening_failure: OSError | None = None

    @property
    def place(self) -> Place:
        if self._place is None:
            self._place = place_of(self.inode.content)
        return self._place

    def observe(self, inode: Inode) -> None:
        """Replies overtake one another, so an older one is ignored."""
        known, seen = version_of(self.inode), version_of(inode)
        if seen >= known:
            self.inode, self._place = inode, None
            self.seen_at = self._context.clock.monotonic()
            if seen > known:
                self._on_change()

    async def execute(self, operation: Operation, caller: Caller | None = None) -> Inode:
        operation.at.CopyFrom(Location(base=self.inode.id))
        try:
            result = await self._context.batcher.submit(
                self.session, caller or self._caller, operation
            )
        except FileNotFoundError:
            raise failure(errno.ESTALE, "the file was removed, and its data is gone") from None
        self.observe(result.inode)
        return result.inode

    async def refresh(self) -> Inode:
        return await self.execute(Operation(open=Open()))

    async def widen(self) -> None:
        """Those who wait for an attempt share its failure, or each would take a whole timeout."""
        earlier = self._widening_failure
        async with self._widening:
            if self.inode.content.wide:
                return
            if self._widening_failure and self._widening_failure is not earlier:
                raise os_error(self._widening_failure)
            try:
                await self.execute(Operation(widen=Widen()))
            except OSError as error:
                self._widening_failure = os_error(error)
                raise
