"""`emberfs.trace`: client operations as Chrome trace events, alone or within PyTorch's."""

import errno
import gzip
import json
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from emberfs.client import recording

LocalPath = str | os.PathLike[str]
_BASE = "baseTimeNanoseconds"
_GZIP = b"\x1f\x8b"


class Trace:
    """From `trace`. It is filled when the block ends."""

    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._rows: list[list[Any]] | None = None

    @property
    def events(self) -> list[dict[str, Any]]:
        """In Chrome's format, in microseconds from the start of the trace."""
        return self._events(self._started_ns)

    def save(self, path: LocalPath, *, profile: Any = None) -> None:
        """Writes a local JSON file for Perfetto, compressed if its name ends in .gz.

        `profile` is a `torch.profiler.profile` that has ended, or the path of the trace that it
        exported. Its events are included, on the same clock.
        """
        own: dict[str, Any] = {_BASE: self._started_ns, "traceEvents": []}
        document = own if profile is None else _read_profile(profile)
        # Releases of PyTorch that name no base count from 1970.
        document["traceEvents"] += self._events(int(document.get(_BASE, 0)))
        data = json.dumps(document).encode()
        path = _destination(path)
        # It may replace the profile, which a failure must not destroy.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _events(self, base_ns: int) -> list[dict[str, Any]]:
        if self._rows is None:
            raise RuntimeError("the trace is still being recorded; use it after the `with` block")
        events: list[dict[str, Any]] = []
        for kind, name, start_ns, end_ns, pid, tid, number, details in self._rows:
            start, end = (start_ns - base_ns) / 1000, (end_ns - base_ns) / 1000
            label = name if kind == "request" else f"emberfs.{name}"
            event = {"name": label, "cat": f"emberfs.{kind}", "pid": pid, "tid": tid, "ts": start}
            if kind == "call":
                events.append(event | {"ph": "X", "dur": end - start, "args": details})
            else:  # These overlap on their thread, which complete events may not.
                event["id"] = f"{pid}.{number}"
                events += [event | {"ph": "b", "args": details}, event | {"ph": "e", "ts": end}]
        return events


@contextmanager
def trace(path: LocalPath | None = None) -> Iterator[Trace]:
    """Records every client of this process, and of the workers that it starts within the block.

    With `path`, the trace is saved there when the block ends, also by an exception.
    """
    result, pid = Trace(), os.getpid()
    path = None if path is None else _destination(path)  # Now, rather than after a long run.
    descriptor, spool_path = tempfile.mkstemp(prefix="emberfs-trace-")
    with open(descriptor, "rb") as lines:
        try:
            spool = recording.start(spool_path)
        except BaseException:
            os.unlink(spool_path)
            raise
        try:
            yield result
        finally:
            recording.stop(spool)
            if os.getpid() == pid:  # Not in a forked child that leaves the block too.
                with suppress(FileNotFoundError):
                    os.unlink(spool_path)
                result._rows = sorted(_parse(lines), key=lambda row: row[2])
                if lines.tell() >= recording.MAX_SPOOL_BYTES:
                    message = "the trace reached its size limit and lacks its end; trace less"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
                if path is not None:
                    result.save(path)


def _destination(path: LocalPath) -> Path:
    whole, given = Path(path).absolute(), os.fspath(path)
    if whole.is_dir():
        raise OSError(errno.EISDIR, "a trace is a file; name one, such as trace.json", given)
    if not whole.parent.is_dir():
        raise OSError(errno.ENOENT, "a trace goes in a local directory; make that first", given)
    return whole


def _parse(lines: Iterator[bytes]) -> Iterator[list[Any]]:
    for line in lines:
        with suppress(ValueError):  # Cut short by a full disk.
            yield json.loads(line)


def _read_profile(profile: Any) -> dict[str, Any]:
    if not isinstance(profile, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(exported := os.path.join(folder, "profile.json"))
            return _read_profile(exported)
    data = Path(profile).read_bytes()
    try:
        document = json.loads(gzip.decompress(data) if data.startswith(_GZIP) else data)
    except (ValueError, EOFError, gzip.BadGzipFile):
        document = None
    if not (isinstance(document, dict) and isinstance(document.get("traceEvents"), list)):
        raise ValueError(
            f"{os.fspath(profile)!r} is not a whole Chrome trace; "
            "name a file from the profiler's `export_chrome_trace`"
        )
    return document
