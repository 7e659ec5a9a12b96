"""What a process leaves open is closed as it exits."""

import atexit
import sys
import threading
from contextlib import suppress
from multiprocessing import parent_process, util
from typing import Protocol, TypeVar
from weakref import WeakSet

from emberfs.client.blocking.loop import exclude_other_threads

T = TypeVar("T")


class Leftover(Protocol):
    def _before_exit(self) -> None: ...

    def _at_exit(self) -> None: ...


class LeftoverFile(Leftover, Protocol):
    def _keep_from_other_threads(self) -> None: ...


files: "WeakSet[LeftoverFile]" = WeakSet()
clients: "WeakSet[Leftover]" = WeakSet()


def members(group: "WeakSet[T]") -> list[T]:
    while True:
        try:
            return list(group)
        except RuntimeError:  # Another thread opened something meanwhile.
            continue


def report(error: BaseException) -> None:
    """For a failure that has no caller left to be raised in."""
    print(f"emberfs: could not finish writing what was left open: {error}", file=sys.stderr)


def _finish(*, last: bool = False) -> None:
    left_open = members(files)
    if last:
        # Daemon threads would find their files closed, and print tracebacks or open them anew.
        for file in left_open:
            file._keep_from_other_threads()
        exclude_other_threads()
    for leftover in [*left_open, *members(clients)]:
        try:
            leftover._at_exit()
        except OSError as error:
            report(error)


def _finish_after_other_threads() -> None:
    def others() -> list[threading.Thread]:
        spared = threading.main_thread(), threading.current_thread()
        return [t for t in threading.enumerate() if not t.daemon and t not in spared]

    def finish() -> None:
        while waiting := others():
            waiting[0].join()
        _finish()

    if others():
        threading.Thread(target=finish, daemon=False).start()
    else:
        _finish()


def _watch_worker(_: object = None) -> None:
    """A forked multiprocessing worker leaves by os._exit, which skips atexit."""
    util.Finalize(None, _finish_after_other_threads, exitpriority=-100)


class _AfterExitHandlers:
    """Handlers that were registered earlier run later, and may still write to their files.

    So the closing is in the finalizer: atexit lets go of its handlers once it has called them all.
    """

    _exiting = False

    def __call__(self) -> None:
        self._exiting = True
        # One of those handlers may also stop the cluster, or end the process.
        leftovers: list[Leftover] = [*members(files), *members(clients)]
        for leftover in leftovers:
            with suppress(OSError):  # Closing reports it.
                leftover._before_exit()

    def __del__(self) -> None:
        if self._exiting:
            _finish(last=True)


atexit.register(_AfterExitHandlers())
util.register_after_fork(_watch_worker, _watch_worker)
if parent_process():
    _watch_worker()
