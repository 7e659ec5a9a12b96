"""When a signal to a waiting program ends its wait."""

import asyncio
import errno

from emberfs.fuse._libfuse import Request
from emberfs.fuse.stalls import is_being_stopped

PATIENCE_SECONDS = 0.5


def on_interrupt(request: Request) -> None:
    """Lets go of a program that is being stopped, if the cluster does not answer soon.

    Programs do not expect EINTR from a file, so timers and SIGCHLD end nothing. The work itself
    goes on, since a write or a rename that has been sent cannot be taken back. A wait for a lock is
    different: any signal ends it.
    """
    if request.end_wait:
        request.end_wait()
    _check_later(request)


def _check_later(request: Request) -> None:
    asyncio.get_running_loop().call_later(PATIENCE_SECONDS, _check, request)


def _check(request: Request) -> None:
    if request.answered:
        return
    if _is_being_stopped(request.pid):
        request.reply(errno.EINTR)
    else:
        # The kernel reports only the first signal, and a later one may matter.
        _check_later(request)


def _is_being_stopped(pid: int) -> bool:
    try:
        return is_being_stopped(pid)
    except OSError:
        return True  # Better a needless EINTR than a program that cannot be killed.
