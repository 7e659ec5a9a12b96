"""The thread on which all of a process's blocking clients run."""

import asyncio
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import uvloop

from emberfs.client import recording
from emberfs.client.api.connection import keep_for_ever
from emberfs.client.failures import failure

T = TypeVar("T")
P = ParamSpec("P")

_loop: asyncio.AbstractEventLoop | None = None
_thread_id: int | None = None
_sole_caller: int | None = None
_starting = threading.Lock()
_running: set[object] = set()
"""A loop keeps only weak references to its tasks."""


class _Call(Generic[T]):
    __slots__ = ("ended", "error", "result", "task", "wake", "work")

    result: T

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.work = work
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None
        self.ended = False
        self.wake = threading.Lock()
        self.wake.acquire()

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        _running.add(self)
        self.task = loop.create_task(self._run())

    def cancel(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.task:
            # After the task's first step: cancelled before it, `_run` would never run at all.
            loop.call_soon(self.task.cancel)
        elif not self.ended:  # The interrupt came before the call was handed over.
            self.work.close()
            self._end()

    async def _run(self) -> None:
        try:
            self.result = await self.work
        except asyncio.CancelledError:
            self.error = failure(errno.ENOTCONN, "the client is closed")
        except Exception as error:
            self.error = error
        self._end()

    def _end(self) -> None:
        _running.discard(self)
        # Freed on the caller's thread, a task would run a finalizer there that swallows Ctrl-C.
        self.task = None
        self.ended = True
        self.wake.release()


def run(work: Coroutine[Any, Any, T], *, see_through: bool = False) -> T:
    """Runs `work` on the thread, and waits.

    If the wait is interrupted, as by Ctrl-C, the work is cancelled and has ended by the time this
    raises, so that it cannot touch the caller's buffers later. With `see_through` it carries on.
    """
    if spool := recording.spool:
        return cast(T, spool.call(partial(_run, work, see_through), work))
    return _run(work, see_through)


def _run(work: Coroutine[Any, Any, T], see_through: bool) -> T:
    if not can_wait():
        work.close()
        raise RuntimeError("emberfs cannot wait on its own thread, or after Python has shut down")
    _halt_if_excluded()
    loop, call = _loop or _start(), _Call(work)
    try:
        loop.call_soon_threadsafe(call.start, loop)
        call.wake.acquire()
    except BaseException:
        while not (see_through or call.ended):
            try:
                loop.call_soon_threadsafe(call.cancel, loop)
                call.wake.acquire()
            except BaseException:  # A further interrupt cancels harder; the first one is raised.
                continue
        raise
    _halt_if_excluded()
    if call.error is None:
        return call.result
    try:
        raise call.error
    finally:
        call.error = None  # Else a cycle would keep the caller's buffers exported.


def run_later(work: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """For finalizers, which may run on any thread and must not wait."""

    def start() -> None:
        task = asyncio.create_task(work())
        _running.add(task)
        task.add_done_callback(_running.discard)

    if _loop and not sys.is_finalizing():
        _loop.call_soon_threadsafe(start, context=Context())


def exclude_other_threads() -> None:
    """From now on they stand still in their calls, as Python is about to make them anyway."""
    global _sole_caller
    _sole_caller = threading.get_ident()


def _halt_if_excluded() -> None:
    if _sole_caller not in (None, threading.get_ident()):
        threading.Event().wait()


def can_wait() -> bool:
    return threading.get_ident() != _thread_id and not sys.is_finalizing()


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method that runs `method` of `self._aio`, with the same signature and text."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self._aio, *args, **kwargs))

    return call


def _start() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            loop = uvloop.new_event_loop()
            threading.Thread(
                target=_serve, args=(loop,), name=recording.LOOP_THREAD, daemon=True
            ).start()
            _loop = loop
        return _loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    global _thread_id
    _thread_id = threading.get_ident()
    # A signal that lands here would not wake the main thread from its wait.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    loop.run_forever()


def _leave_to_parent() -> None:
    global _loop, _thread_id, _starting, _running
    keep_for_ever((_loop, _running))
    _loop, _thread_id, _starting, _running = None, None, threading.Lock(), set()


os.register_at_fork(after_in_child=_leave_to_parent)
