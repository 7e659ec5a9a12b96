"""The log of a process that runs for long: one logfmt record per line, in files of bounded size."""

import fcntl
import json
import logging
import os
import re
import shutil
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from emberfs.cli.text import printable

MAX_LOG_BYTES = 16 << 20
MAX_FIELD_CHARACTERS = 8192
TRIM_SECONDS = 1.0

_BARE = re.compile(r"[\w.:/@+-]+", re.ASCII)
_VALUE = r'(?:"(?:[^"\\]|\\.)*"|[^ "]+)'
_MESSAGE = re.compile(rf"time=\S+ level=\S+ service={_VALUE} logger={_VALUE} message=({_VALUE})")


def _shortened(text: str) -> str:
    """Both ends stay, since a traceback names its error last."""
    half = MAX_FIELD_CHARACTERS // 2
    return text if len(text) <= MAX_FIELD_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


class _Formatter(logging.Formatter):
    """A file name in a message must not be able to forge a line or a field, or steer a terminal."""

    def __init__(self, service: str, for_terminal: bool) -> None:
        super().__init__()
        self._service = printable(service)
        self._for_terminal = for_terminal

    def format(self, record: logging.LogRecord) -> str:
        message = printable(_shortened(record.getMessage()))
        trace = []
        if record.exc_info and record.exc_info[0]:
            text = _shortened(self.formatException(record.exc_info))
            trace = [printable(line) for line in text.split("\n")]
        if self._for_terminal:
            first = f"{self.formatTime(record)} {record.levelname} {self._service}: {message}"
            return "\n    ".join([first, *trace])
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": when.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": printable(record.name),
            "message": message,
        }
        if trace:
            fields["exception"] = "\n".join(trace)
        return " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())


def log_to_stderr(service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, for_terminal=bool(sys.stderr) and os.isatty(2)))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)


def message_of(line: str) -> str:
    """A line that is no record is its own message."""
    if match := _MESSAGE.match(line):
        with suppress(ValueError):
            return str(json.loads(match[1])) if match[1].startswith('"') else match[1]
    return line


def trim_log(path: Path) -> bool:
    """Keeps one older part. The file stays in place, since its writers hold it open to append."""
    with suppress(OSError):
        if path.stat().st_size > MAX_LOG_BYTES:
            with path.open("r+b") as current:
                # Mounts share a log, and a second trim would replace the older part with nothing.
                fcntl.flock(current, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(current.fileno()).st_size > MAX_LOG_BYTES:
                    with suppress(OSError), open(f"{path}.1", "wb", opener=_privately) as older:
                        shutil.copyfileobj(current, older)
                    current.truncate(0)
                    return True
    return False


def keep_trimmed(path: Path) -> None:
    """For as long as the process lives."""

    def trim() -> None:
        while True:
            trim_log(path)
            time.sleep(TRIM_SECONDS)

    threading.Thread(target=trim, name="log trimmer", daemon=True).start()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
