"""One step of a batch: the same operation on many files, with little work for each."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import TypeVar

from emberfs.client.api.arguments import Name, encoded
from emberfs.client.api.connection import Connection
from emberfs.client.session import Session
from emberfs.proto.meta_pb2 import Open, Operation, Result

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
    connection: Connection, session: Session, names: Sequence[Name], request: Open
) -> list[Result | Exception]:
    """Opens without handles, so the caller must have the session pinned."""
    submit, caller = connection.core().context.batcher.submit, connection.caller
    operation = Operation(open=request)
    at = operation.at
    futures: list[asyncio.Future[Result]] = []
    for name in names:
        try:
            at.path = encoded(name)
        except (OSError, ValueError) as error:
            futures.append(asyncio.get_running_loop().create_future())
            futures[-1].set_exception(error)
        else:
            futures.append(submit(session, caller, operation))
    return await outcomes(futures)


def raise_first(names: Iterable[Name], found: Iterable[object]) -> None:
    for name, outcome in zip(names, found, strict=True):
        if isinstance(outcome, BaseException):
            if isinstance(outcome, OSError):
                outcome.filename = name
            raise outcome
