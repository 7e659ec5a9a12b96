"""What a process leaves open is closed as it exits."""

import atexit
import sys
import threading
from multiprocessing import parent_process, util
from typing import Protocol
from weakref import WeakSet


class Leftover(Protocol):
    def _at_exit(self) -> None: ...


files: "WeakSet[Leftover]" = WeakSet()
clients: "WeakSet[Leftover]" = WeakSet()


def members(group: "WeakSet[Leftover]") -> list[Leftover]:
    while True:
        try:
            return list(group)
        except RuntimeError:  # Another thread opened something meanwhile.
            continue


def report(error: BaseException) -> None:
    """For a failure that has no caller left to be raised in."""
    print(f"emberfs: could not finish writing what was left open: {error}", file=sys.stderr)


def _finish() -> None:
    for leftover in members(files) + members(clients):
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


atexit.register(_finish)
util.register_after_fork(_watch_worker, _watch_worker)
if parent_process():
    _watch_worker()
