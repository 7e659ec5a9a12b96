"""Runs a batch: in as few transactions as it fits, and each mutation at most once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from errno import EALREADY, EINVAL, EOPNOTSUPP
from functools import partial
from stat import S_ISDIR

from emberfs.errors import RpcError
from emberfs.kv.interface import Glance, LimitError, Store, Transaction
from emberfs.meta import (
    attributes,
    creating,
    keys,
    locking,
    probing,
    reading,
    removing,
    renaming,
    sessions,
    truncation,
    xattrs,
)
from emberfs.meta.access import Access
from emberfs.meta.batcher import Batcher
from emberfs.meta.bearer import Bearer
from emberfs.meta.context import Context
from emberfs.meta.inode_numbers import InodeNumbers
from emberfs.meta.placement import Placement
from emberfs.meta.stops import NeedsChains, NeedsNewChains, NeedsTruncation, Postponed, Refusal
from emberfs.meta.tree import WORK_PER_TRANSACTION, Tree
from emberfs.meta.truncator import Truncator
from emberfs.net.tokens import User
from emberfs.proto.common_pb2 import Code
from emberfs.proto.meta_pb2 import Batch, BatchReply, Operation, Result
from emberfs.proto.meta_records_pb2 import ResultRecord
from emberfs.proto.operations import mutates
from emberfs.runtime import Clock

MAX_OPERATIONS = 4096
MAX_KNOWN = 2048
"""Inodes, paths and answers that are kept between batches."""
_MUTATION_WORK = 4

_HANDLERS: dict[str | None, Callable[[Context, Tree, Operation], Awaitable[Result]]] = {
    "stat": reading.stat,
    "list": reading.list_entries,
    "open": creating.open_file,
    "make": creating.make,
    "make_probe": probing.make_probe,
    "link": creating.link,
    "remove": removing.remove,
    "rename": renaming.rename,
    "set_attributes": attributes.set_attributes,
    "publish": attributes.publish,
    "widen": attributes.widen,
    "set_layout": attributes.set_layout,
    "get_xattr": xattrs.get_xattr,
    "list_xattrs": xattrs.list_xattrs,
    "set_xattr": xattrs.set_xattr,
    "set_lock": locking.set_lock,
    "test_lock": locking.test_lock,
    "cancel_wait": locking.cancel_wait,
    "count_inodes": reading.count_inodes,
}

_Planned = tuple[Operation, str | None, bool]
"""An operation, its kind, and whether it is a mutation."""


@dataclass(slots=True)
class _Progress:
    """What one transaction did for a batch, and what must happen before the next."""

    results: list[bytes] = field(default_factory=list)
    """Encoded, since protobuf copies a message more slowly than it encodes and decodes it."""
    truncating: list[int] = field(default_factory=list)
    postponed: Postponed | None = None
    session_ended: bool = False


@dataclass(slots=True)
class _Known:
    """What has been worked out from one glance at the store, and one version of the routing."""

    tree: Tree
    routing: int
    directories: dict[tuple[bytes, bytes], bytes] = field(default_factory=dict)
    """Answers to Stat. Every walk of a path through a mount asks for the same few."""


class Executor:
    def __init__(
        self,
        clock: Clock,
        store: Store,
        batcher: Batcher,
        placement: Placement,
        truncator: Truncator,
    ) -> None:
        self._clock = clock
        self._store = store
        self._batcher = batcher
        self._placement = placement
        self._truncator = truncator
        self._numbers = InodeNumbers(store)
        self._known: _Known | None = None

    async def execute(self, batch: Batch, user: User | None) -> BatchReply:
        operations, reply = batch.operations, BatchReply()
        if (count := len(operations)) > MAX_OPERATIONS:
            raise RpcError(
                Code.INVALID, f"a batch has at most {MAX_OPERATIONS} operations, not {count}"
            )
        if count and not mutates(operations[0]) and (glance := self._store.glance()):
            try:
                if await self._read_at_once(glance, batch, user, reply):
                    return reply
            finally:
                glance.release()
        try:
            return await self._execute_rest(batch, user, reply)
        except LimitError as error:
            raise RpcError(Code.INVALID, f"an operation is too large: {error}") from error

    async def _read_at_once(
        self, glance: Glance, batch: Batch, user: User | None, reply: BatchReply
    ) -> bool:
        """Answers operations up to the first that needs a transaction. True if none does."""
        known = self._known
        if (
            known is None
            or known.tree.kv is not glance
            or known.routing != self._placement.version
            or known.tree.remembered + len(known.directories) > MAX_KNOWN
        ):
            known = self._known = _Known(Tree(glance, 0, writable=False), self._placement.version)
        tree, directories, results = known.tree, known.directories, reply.results
        tree.work = 0
        context, caller = None, batch.caller.SerializeToString()
        for operation in batch.operations:
            kind = operation.WhichOneof("kind")
            # A user's answers carry grants, which are theirs alone.
            question = (caller, operation.SerializeToString()) if kind == "stat" else None
            if question and not user and (answer := directories.get(question)):
                results.add().MergeFromString(answer)
                continue
            if kind == "list" or tree.work >= WORK_PER_TRANSACTION:
                return False
            if not question and mutates(operation):
                return False
            context = context or self._context(batch, user, 0)
            result = results.add()
            try:
                await _run(context, tree, operation, kind, result)
            except Postponed:
                del results[-1]
                return False
            if question and not user and S_ISDIR(result.inode.mode):
                directories[question] = result.SerializeToString()
        return True

    def _context(self, batch: Batch, user: User | None, listings: int) -> Context:
        bearer = Bearer(user, batch.session, self._clock.wall_ns() // 10**9) if user else None
        access = bearer.access if bearer else Access(batch.caller)
        return Context(access, batch.session, self._placement, self._numbers, listings, bearer)

    async def _execute_rest(self, batch: Batch, user: User | None, reply: BatchReply) -> BatchReply:
        plan: list[_Planned] = []
        writing, listings = False, 0
        for operation in batch.operations[len(reply.results) :]:
            kind = operation.WhichOneof("kind")
            mutation = mutates(operation)
            plan.append((operation, kind, mutation))
            writing |= mutation
            listings += kind == "list"
        context = self._context(batch, user, listings)

        while True:
            if writing:
                progress = await self._batcher.submit(partial(_advance, context, plan))
            else:
                await asyncio.sleep(0)  # From here on it has a task, which an engine may need.
                progress = await self._store.transact(partial(self._read, context, plan))
            if progress.session_ended:
                raise sessions.expired(batch.session)
            for result in progress.results:
                reply.results.add().MergeFromString(result)
            plan = plan[len(progress.results) :]
            if not plan:
                return reply
            writing |= type(progress.postponed) is Postponed
            await self._clear_the_way(context, progress)

    def _read(
        self, context: Context, plan: Sequence[_Planned], transaction: Transaction
    ) -> Awaitable[_Progress]:
        return _advance(context, plan, Tree(transaction, 0, writable=False, clock=self._clock))

    async def _clear_the_way(self, context: Context, progress: _Progress) -> None:
        # An engine that answers inline never yields by itself.
        await asyncio.sleep(0)
        await self._truncator.finish(progress.truncating)
        need = progress.postponed
        if isinstance(need, NeedsNewChains):
            refusal = await self._placement.ensure_chains(need.replicas)
            context.chain_refusals[need.replicas] = refusal
        elif isinstance(need, NeedsChains):
            await self._placement.await_chains(need.replicas)


async def _advance(context: Context, plan: Sequence[_Planned], tree: Tree) -> _Progress:
    progress = _Progress()
    floor = None
    for operation, kind, mutation in plan:
        # Overwriting many files would otherwise wait for the chains once per file. Such opens may
        # run ahead: they wait by themselves for a file being cut, and their results are stored.
        if progress.truncating and not (mutation and kind == "open"):
            break
        try:
            if not mutation:
                result = Result()
                await _run(context, tree, operation, kind, result)
            else:
                if floor is None:
                    floor = await _floor(context, tree, plan)
                if floor is None:
                    return _Progress(session_ended=True)
                record = await _run_once(context, tree, operation, kind, floor)
                result = record.result
                if record.truncating:
                    progress.truncating.append(result.inode.id)
        except NeedsTruncation as need:
            progress.truncating.append(need.inode)
            break
        except Postponed as need:
            progress.postponed = need
            break
        if not progress.truncating:
            progress.results.append(result.SerializeToString())
        tree.work += 1
        if tree.full:
            break
    return progress


async def _floor(context: Context, tree: Tree, plan: Sequence[_Planned]) -> int | None:
    lowest = min(operation.request_id for operation, _, mutation in plan if mutation)
    return await sessions.floor_above(tree.kv, context.session, lowest)


async def _run(
    context: Context, tree: Tree, operation: Operation, kind: str | None, result: Result
) -> None:
    """Fills `result`, which is empty."""
    context.result = result
    try:
        if kind is None:
            raise Refusal(EOPNOTSUPP, "the meta server lacks this operation; upgrade it")
        if bearer := context.bearer:
            held = await bearer.check(tree, operation, kind)
        if (answer := await _HANDLERS[kind](context, tree, operation)) is not result:
            result.CopyFrom(answer)
        if bearer:
            await bearer.endorse(tree, operation, held, result)
    except Refusal as refusal:
        result.Clear()
        result.errno, result.message = refusal.errno, refusal.message


async def _run_once(
    context: Context, tree: Tree, operation: Operation, kind: str | None, floor: int
) -> ResultRecord:
    request_id = operation.request_id
    if not request_id:
        return _refused(EINVAL, "a mutation needs a request id; number them from 1")
    if request_id < floor:
        return _refused(EALREADY, f"the session reported request {request_id} finished")
    tree.work += _MUTATION_WORK
    key = keys.result(context.session, request_id)
    if (stored := await tree.kv.get(key)) is not None:
        return ResultRecord.FromString(stored)
    # Failures are stored too, or a late duplicate could succeed after the caller saw one.
    record = ResultRecord()
    result = record.result
    await _run(context, tree, operation, kind, result)
    if kind in ("open", "set_attributes") and not (result.created or result.errno):
        node = await tree.load(result.inode.id)
        record.truncating = truncation.is_begun_by(node, context.session, request_id)
    tree.kv.set(key, record.SerializeToString())
    return record


def _refused(errno: int, message: str) -> ResultRecord:
    return ResultRecord(result=Result(errno=errno, message=message))
