"""One supervised service: its process, its log, and when to start it again."""

import ctypes
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from emberfs.cli.background import PROGRAM, describe_exit
from emberfs.cli.logs import trim_log

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10.0
STEADY_SECONDS = 10.0

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Child:
    def __init__(
        self,
        name: str,
        role: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log_file: Path,
        lock: int,
    ) -> None:
        self.name = name
        self.role = role
        self.failure: str | None = None
        """Why it last exited."""
        self._command = [*PROGRAM, "serve", role, f"--name={name}", *arguments]
        self._environment = environment
        self._log_file = log_file
        self._lock = lock
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._start_at = 0.0
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self._log_offset = 0

    @property
    def pid(self) -> int | None:
        """None unless it runs."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def tend(self) -> None:
        """Notices an exit, and starts the service when it is due."""
        now = time.monotonic()
        if self._process and self._process.poll() is not None:
            status, self._process = self._process.returncode, None
            self._failed(self._last_words(status), by_itself=status != -signal.SIGKILL)
        if not self._process and now >= self._start_at:
            self._started_at = now
            try:
                self._start()
            except OSError as error:
                self._failed(f"cannot be started: {error}; mend that", by_itself=True)
        if trim_log(self._log_file):
            self._log_offset = 0

    def signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def last_lines(self) -> list[str]:
        """Of what it has logged since it last started."""
        with suppress(OSError), self._log_file.open("rb") as file:
            file.seek(max(self._log_offset, file.seek(0, os.SEEK_END) - 65536))
            return file.read().decode(errors="replace").splitlines()
        return []

    def _start(self) -> None:
        self._log_file.parent.mkdir(mode=0o700, exist_ok=True)
        with self._log_file.open("ab") as output:
            self._log_offset = output.tell()
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                umask=0o077,
                pass_fds=[self._lock],
                # Ctrl-C is for the supervisor, which would otherwise restart what it stopped.
                start_new_session=True,
                preexec_fn=partial(_die_with, os.getpid()),
            )

    def _failed(self, failure: str, *, by_itself: bool) -> None:
        now = time.monotonic()
        if now - self._started_at > STEADY_SECONDS:
            self._pause_seconds = FIRST_PAUSE_SECONDS
        # Being killed says little about whether the next start will work.
        pause_seconds = self._pause_seconds if by_itself else min(self._pause_seconds, 1.0)
        self._pause_seconds = min(self._pause_seconds * 2, LONGEST_PAUSE_SECONDS)
        self._start_at = now + pause_seconds
        self.failure = f"{self.name}: {failure}"
        log.warning("%s (restarting in %.1f s)", self.failure, pause_seconds)

    def _last_words(self, status: int) -> str:
        for line in reversed(self.last_lines()):
            if line.startswith("error: "):
                return line.removeprefix("error: ")
        return f"{describe_exit(status)}; see {self._log_file}"


def _die_with(parent: int) -> None:
    # SIGKILL also ends a stopped process, and services are built to survive it.
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
