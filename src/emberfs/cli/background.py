"""`--detach`: a command runs itself again in the background, and waits until that copy is ready.

Until then the copy's standard error is passed on, so it fails in its own words. A NUL byte there
says that it is ready.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import typer

from emberfs.cli.failures import describe
from emberfs.cli.text import tell
from emberfs.errors import SetupError

# -P keeps a directory named like a module from being imported just because we start beside it.
PROGRAM = (sys.executable, "-P", "-m", "emberfs")
_READY = b"\0"


def start(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """Secrets go in `variables`. The copy runs in /, so paths must be absolute."""
    child = subprocess.Popen(
        [*PROGRAM, *arguments, "--background"],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    )
    assert child.stderr
    try:
        while received := os.read(child.stderr.fileno(), 4096):
            said, ready, _ = received.partition(_READY)
            with suppress(OSError):
                os.write(2, said)
            if ready:
                return
    except KeyboardInterrupt:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(30)
        raise
    status = child.wait()
    if status <= 0:
        raise SetupError(
            f"`emberfs {arguments[0]}` {describe_exit(status)} before it was ready; "
            "run it without --detach to see why"
        )
    raise typer.Exit(status)


def announce_ready(log_file: Path) -> None:
    """Lets start() return. From here on, standard error goes to the log."""
    try:
        log_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        tell("warning", f"no log is kept: {describe(error)}")
        log = os.open(os.devnull, os.O_WRONLY)
    pipe = os.dup(2)
    os.dup2(log, 2)
    os.close(log)
    with suppress(BrokenPipeError):
        os.write(pipe, _READY)
    os.close(pipe)


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
