"""Frees programs that are being stopped from the waits that the kernel does not interrupt.

Those are reads, which it mostly makes in the background, and the closes of an exiting process.
"""

import asyncio
import errno
import signal
from contextlib import suppress
from pathlib import Path

from emberfs.fuse._libfuse import Session

SWEEP_SECONDS = 1.0

# The kernel shows any signal that will kill a thread as a pending SIGKILL.
_KILL = 1 << (signal.SIGKILL - 1)
_ENDING = sum(
    1 << (number - 1) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
)
_PF_SIGNALED = 0x400
_FLAGS_FIELD = 6


def is_being_stopped(thread: int) -> bool:
    """Raises OSError if the thread cannot be seen."""
    status = Path(f"/proc/{thread}/status").read_bytes()
    fields = dict(line.partition(b":")[::2] for line in status.split(b"\n"))
    pending = int(fields[b"SigPnd"], 16) | int(fields[b"ShdPnd"], 16)
    pending &= ~int(fields[b"SigBlk"], 16)
    figures = Path(f"/proc/{thread}/stat").read_bytes().rpartition(b")")[2].split()
    if pending & _KILL or int(figures[_FLAGS_FIELD]) & _PF_SIGNALED:
        return True
    return bool(pending & _ENDING) and not _is_in_page_fault(thread)


def _is_in_page_fault(thread: int) -> bool:
    """There an error means SIGBUS, which would kill a program that meant to save its work first."""
    with suppress(PermissionError, FileNotFoundError):
        return Path(f"/proc/{thread}/syscall").read_bytes().startswith(b"-1")
    return False


async def free_stalled(session: Session) -> None:
    """Runs until it is cancelled."""
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        _sweep(session)


def _sweep(session: Session) -> None:
    for request in session.unanswered():
        if request.operation in ("read", "flush") and request.age_seconds > SWEEP_SECONDS:
            # A reader that is gone no longer waits, and others may want the pages.
            with suppress(OSError):
                if is_being_stopped(request.pid):
                    request.reply(errno.EINTR)
