"""What every driver needs: commands, a work directory, and an orderly end."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from emberfs.bench.pattern import WrongDataError
from emberfs.bench.target import MIB
from emberfs.errors import SetupError

_COMMAND_SECONDS = 900  # Enough to install a peer.
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_driver(main: Callable[[], int]) -> None:
    """Exit with `main`'s status. A signal unwinds it; more signals do not cut the clean-up."""

    def unwind(number: int, frame: object) -> None:
        for interrupt in _INTERRUPTS:
            signal.signal(interrupt, lambda *_: None)
        raise SystemExit(128 + number)

    for interrupt in _INTERRUPTS:
        signal.signal(interrupt, unwind)
    try:
        sys.exit(main())
    except (OSError, SetupError, WrongDataError) as error:
        sys.exit(f"error: {error}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def command(
    *arguments: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    """Its output. An interrupt waits for it, since a half-started system is hard to stop."""
    # Files rather than pipes, which a daemon that it starts might hold open.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=env,
            cwd=cwd,
            start_new_session=True,
        ) as process:
            try:
                process.wait(_COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            reason = errors.read().strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise SetupError(f"{shlex.join(map(str, arguments))} failed: {reason}")
        return output.read()


def add_directory_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path("/var/tmp"),
        help="a short path on the disk to measure; a new folder in it holds all state",
    )


@contextmanager
def work_directory(parent: Path, needed_bytes: int) -> Iterator[Path]:
    free_bytes = shutil.disk_usage(parent).free
    if free_bytes < needed_bytes:
        raise SetupError(
            f"{parent} has {free_bytes // MIB:,} MiB free but {needed_bytes // MIB:,} are needed; "
            "pass a smaller --size or another --dir"
        )
    directory = Path(tempfile.mkdtemp(prefix="emberfs-", dir=parent.resolve()))
    try:
        yield directory
    finally:
        if os.fsencode(directory.name) in Path("/proc/self/mounts").read_bytes():
            say(f"something is still mounted under {directory}; unmount it, then remove that")
        else:
            shutil.rmtree(directory)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
