"""Programs that take locks, each run as a process of its own: lockers.py NAME ARGUMENT..."""

import contextlib
import ctypes
import fcntl
import os
import signal
import sqlite3
import struct
import subprocess
import sys
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")


def range_lock(file, command, kind, start=0, length=0):
    """Returns the kind, start, length and pid that fcntl leaves in its argument."""
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    kind, _, *rest = _FLOCK.unpack(answer)
    return kind, *rest


@contextlib.contextmanager
def running(*commands):
    """Each command is a function of this module, and its arguments."""
    with contextlib.ExitStack() as stack:
        processes = []
        for function, *arguments in commands:
            command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            processes.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(processes[-1].kill)
        yield processes


def is_waiting(process):
    """Whether it sleeps in flock(_, LOCK_EX) or fcntl(_, F_SETLKW)."""
    call = Path(f"/proc/{process.pid}/syscall").read_text().split()
    return call[2:3] in ([hex(fcntl.LOCK_EX)], [hex(fcntl.F_SETLKW)])


def run_all(*commands):
    with running(*commands) as processes:
        assert [process.wait() for process in processes] == [0] * len(commands)


@contextlib.contextmanager
def locked(path, how):
    if how == "filelock":
        import filelock

        with filelock.FileLock(path):
            yield
    else:
        with open(path, "a") as file:
            lock = fcntl.flock if how == "flock" else fcntl.lockf
            lock(file, fcntl.LOCK_EX)
            yield
            lock(file, fcntl.LOCK_UN)


def count(directory, how, times):
    for _ in range(int(times)):
        with locked(Path(directory, "lock"), how), open(Path(directory, "count"), "r+") as file:
            number = int(file.read())
            file.seek(0)
            file.write(str(number + 1))


def hold(path, how):
    with locked(path, how):
        print("held", flush=True)
        sys.stdin.read()


def take_turns(directory, name):
    """Until `stop` appears. Prints each turn, and each wait that a signal ended."""
    signal.signal(signal.SIGUSR1, lambda *_: None)
    libc = ctypes.CDLL(None, use_errno=True)  # Python's own flock would try again.
    with open(Path(directory, "lock"), "a") as file:
        print("ready", flush=True)
        while True:
            if libc.flock(file.fileno(), fcntl.LOCK_EX):
                print(f"errno {ctypes.get_errno()}", flush=True)
                continue
            file.write(f"{name}\n")
            file.flush()
            stop = Path(directory, "stop").exists()
            fcntl.flock(file, fcntl.LOCK_UN)
            if stop:
                return


def transfer(path, times):
    database = sqlite3.connect(path, timeout=200, isolation_level=None)
    for _ in range(int(times)):
        database.execute("begin immediate")
        (last,) = database.execute("select count(*) from log").fetchone()
        database.execute("insert into log values (?, randomblob(3000))", (last,))
        database.execute("commit")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
