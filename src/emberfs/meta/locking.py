"""SetLock, and testing a lock or leaving its queue."""

import stat
from errno import EACCES, EDEADLK, EINVAL, ENOLCK
from os import R_OK, W_OK

from emberfs.chunk import LOCK_END
from emberfs.meta.context import Context
from emberfs.meta.lock_rows import MAX_PER_FILE, LockRows, Rows
from emberfs.meta.lock_rules import overlay
from emberfs.meta.stops import Refusal
from emberfs.meta.tree import Node, Tree
from emberfs.proto.meta_pb2 import Lock, LockOutcome, Operation, Result

MAX_PER_OWNER = 1000
"""Ranges of one file. What a request replaced must fit its stored result."""


async def set_lock(context: Context, tree: Tree, operation: Operation) -> Result:
    node, wanted = await _resolve(context, tree, operation, operation.set_lock.lock)
    rows = LockRows(tree.kv, node.id, wanted.flock)
    try:
        owned = await rows.owned(wanted)
        if wanted.mode == Lock.UNLOCKED:
            outcome = await _grant(rows, owned, wanted, leaving=0)
        else:
            _check_rights(context, node, wanted)
            outcome = await _acquire(rows, owned, wanted, operation.set_lock.overtake)
            if not node.record.ever_locked:
                node.record.ever_locked = True
                tree.save(node)
    finally:
        tree.work += rows.touched
    result = await context.answer(tree, node)
    result.lock.CopyFrom(outcome)
    return result


async def test_lock(context: Context, tree: Tree, operation: Operation) -> Result:
    node, wanted = await _resolve(context, tree, operation, operation.test_lock)
    if wanted.mode == Lock.UNLOCKED:
        raise Refusal(EINVAL)
    _require_any(context, node, R_OK, W_OK)
    rows = LockRows(tree.kv, node.id, wanted.flock)
    held = (await rows.table({}, with_shared=wanted.mode == Lock.EXCLUSIVE)).held_against(wanted)
    tree.work += rows.touched
    return Result(lock=LockOutcome(granted=not held, obstacle=held))


async def cancel_wait(context: Context, tree: Tree, operation: Operation) -> Result:
    node, wanted = await _resolve(context, tree, operation, operation.cancel_wait)
    rows = LockRows(tree.kv, node.id, wanted.flock)
    for key, lock in (await rows.queue()).items():
        if (lock.session, lock.wait) == (wanted.session, wanted.wait):
            rows.drop(key, lock)
    tree.work += rows.touched
    return Result()


async def _acquire(rows: LockRows, owned: Rows, wanted: Lock, overtake: bool) -> LockOutcome:
    queue = await rows.queue()
    table = await rows.table(queue, with_shared=bool(queue) or wanted.mode == Lock.EXCLUSIVE)
    position = table.position(wanted.session, wanted.wait)
    wanted.place = table.place_for(wanted)
    # The queue may be waiting for what this owner holds, so it does not queue up behind it.
    obstacle = table.obstacle(wanted, overtake=overtake or not wanted.wait or bool(owned))
    if not obstacle:
        outcome = await _grant(rows, owned, wanted, leaving=position is not None)
        if position is not None:
            rows.drop(*list(queue.items())[position])
        return outcome
    if wanted.wait and position is None:
        if owned and not wanted.flock and table.would_deadlock(wanted):
            raise Refusal(EDEADLK)
        await _require_room(rows, 1)
        rows.enqueue(wanted)
    if wanted.flock:
        # As in Linux. Else two readers that both convert would wait for each other.
        rows.replace(owned, [])
    holds = bool(owned) and not wanted.flock
    return LockOutcome(obstacle=obstacle, holds=holds, place=wanted.place)


async def _grant(rows: LockRows, owned: Rows, wanted: Lock, *, leaving: int) -> LockOutcome:
    after, replaced = overlay(list(owned.values()), wanted)
    if len(after) > MAX_PER_OWNER:
        raise Refusal(ENOLCK, f"an owner locks at most {MAX_PER_OWNER} ranges of a file")
    await _require_room(rows, len(after) - len(owned) - leaving)
    rows.replace(owned, after)
    return LockOutcome(granted=True, replaced=replaced, holds=bool(after))


async def _require_room(rows: LockRows, count: int) -> None:
    if not await rows.has_room(count):
        raise Refusal(ENOLCK, f"a file has at most {MAX_PER_FILE} locks and waits for them")


async def _resolve(
    context: Context, tree: Tree, operation: Operation, request: Lock
) -> tuple[Node, Lock]:
    node = await context.walk(tree).node(operation.at, follow=True)
    if node.type != stat.S_IFREG:
        raise Refusal(EINVAL, "only regular files can be locked")
    start, end = (0, LOCK_END) if request.flock else (request.start, request.end or LOCK_END)
    if request.mode not in Lock.Mode.values() or not start < end <= LOCK_END:
        raise Refusal(EINVAL)
    return node, Lock(
        mode=request.mode,
        flock=request.flock,
        owner=request.owner,
        start=start,
        end=end,
        pid=request.pid,
        session=context.session,
        wait=request.wait,
        place=request.place,
    )


def _check_rights(context: Context, node: Node, wanted: Lock) -> None:
    """What it takes to open a descriptor on which Linux would allow this lock."""
    if wanted.flock:
        _require_any(context, node, R_OK, W_OK)
    else:
        _require_any(context, node, R_OK if wanted.mode == Lock.SHARED else W_OK)


def _require_any(context: Context, node: Node, *choices: int) -> None:
    # Its owner may have created it, and so have it open, whatever its mode.
    owner = context.access.acts_for_owner(node)
    if not (owner or any(context.may_use(node, bit) for bit in choices)):
        raise Refusal(EACCES)
