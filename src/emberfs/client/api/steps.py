"""One step of a batch: the same operation on many files, with little work for each."""

import asyncio
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

from emberfs.client.api.arguments import Name, encoded
from emberfs.client.api.connection import Connection
from emberfs.client.batcher import MAX_OPERATIONS
from emberfs.client.core import Core
from emberfs.client.failures import failure, os_error
from emberfs.client.session import Session
from emberfs.proto.meta_pb2 import Batch, Caller, Open, Operation, Result

T = TypeVar("T")


async def outcomes(futures: Sequence[asyncio.Future[T]]) -> list[T | Exception]:
    """As asyncio.gather with return_exceptions, without its callback for each future."""
    found: list[T | Exception] = []
    try:
        for future in futures:
            try:
                found.append(await future)
            except Exception as error:
                found.append(error)
    finally:
        for future in futures[len(found) :]:
            if not (future.cancel() or future.cancelled()):
                future.exception()  # Nobody is left to hear of it, so it need not be logged.
    return found


async def open_each(
    connection: Connection,
    session: Session,
    names: Sequence[Name],
    request: Open,
    beside_last: Container[int] = (),
) -> list[Result | Exception]:
    """Opens without handles, so the caller must have the session pinned."""
    paths: list[tuple[int, bytes]] = []
    refused: list[tuple[int, Exception]] = []
    for index, name in enumerate(names):
        try:
            paths.append((index, encoded(name)))
        except (OSError, ValueError) as error:
            refused.append((index, error))
    alone = Operation(open=request).SerializeToString()
    beside = alone + Operation(open=Open(beside_last=True)).SerializeToString()

    def fill(operation: Operation, item: tuple[int, bytes]) -> None:
        operation.MergeFromString(beside if item[0] in beside_last else alone)
        operation.at.path = item[1]

    found = await run_each(connection.core(), connection.caller, session, paths, fill)
    for index, refusal in refused:
        found.insert(index, refusal)
    return found


async def run_each(
    core: Core,
    caller: Caller,
    session: Session,
    items: Sequence[T],
    fill: Callable[[Operation, T], None],
) -> list[Result | Exception]:
    """An operation of the same kind for each item."""
    parts = [
        items[start : start + MAX_OPERATIONS] for start in range(0, len(items), MAX_OPERATIONS)
    ]
    frames = []
    for part in parts:
        batch = Batch()
        add = batch.operations.add
        for item in part:
            fill(add(), item)
        frames.append(core.context.batcher.submit_alike(session, caller, batch))
    found: list[Result | Exception] = []
    for part, results in zip(parts, await outcomes(frames), strict=True):
        if isinstance(results, Exception):
            found += [os_error(results) for _ in part]
        else:
            found += [failure(each.errno, each.message) if each.errno else each for each in results]
    return found


def raise_first(names: Iterable[Name], found: Iterable[object]) -> None:
    for name, outcome in zip(names, found, strict=True):
        if isinstance(outcome, BaseException):
            if isinstance(outcome, OSError):
                outcome.filename = name
            raise outcome
