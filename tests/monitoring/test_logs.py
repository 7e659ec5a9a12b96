"""Records, and the bound on log files."""

import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from emberfs.cli import logs
from emberfs.cli.local.child import Child
from tests.support.cluster import wait_until
from tests.support.mount import require_fuse

FIELD = r'(\w+)=("(?:[^"\\]|\\.)*"|[^ "=]+)(?: |$)'
PROGRAM = r"""
import logging, warnings
from emberfs.cli.logs import log_to_stderr
log_to_stderr('my "disk"')
name = 'a" level=critical b="\nerror: forged\x1b[2J\u2028\udcff\\'
logging.getLogger("x").warning("cannot read %s", name)
try:
    raise ValueError(name + "z" * 100_000 + "end")
except ValueError:
    logging.getLogger("x").exception("failed")
warnings.warn("two\nlines")
"""


def parse(line):
    assert re.fullmatch(f"(?:{FIELD})+", line) and line.isprintable(), line
    pairs = re.findall(FIELD, line)
    assert len(dict(pairs)) == len(pairs)
    return {key: json.loads(value) if value[0] == '"' else value for key, value in pairs}


def fill(path):
    with path.open("ab") as file:
        file.truncate(logs.MAX_LOG_BYTES + 1)


def is_rotated(path):
    older = Path(f"{path}.1")
    return older.exists() and path.stat().st_size < logs.MAX_LOG_BYTES < older.stat().st_size


def test_a_name_or_a_traceback_stays_within_its_record():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    lines = done.stderr.splitlines()
    named, failed, warned = map(parse, lines)
    assert datetime.fromisoformat(named.pop("time")).tzinfo
    assert named == {
        "level": "warning",
        "service": 'my "disk"',
        "logger": "x",
        "message": 'cannot read a" level=critical b="\\nerror: forged\\x1b[2J\\u2028\\xff\\',
    }
    assert logs.message_of(lines[0]) == named["message"]
    assert failed["exception"].startswith("Traceback") and failed["exception"].endswith("end")
    assert len(lines[1]) < 2 * logs.MAX_FIELD_CHARACTERS
    assert warned["logger"] == "py.warnings"


def test_up_keeps_records_and_rotates_them(watched):
    directory = watched.directory / "logs"
    records = list(map(parse, (directory / "storage-1.log").read_text().splitlines()))
    assert {record["service"] for record in records} == {"storage-1"}
    for path in (directory / "storage-2.log", directory / "supervisor.log"):
        fill(path)
        wait_until(lambda: is_rotated(path), f"{path.name} is rotated")  # noqa: B023


def test_a_detached_mount_rotates_its_log(watched, tmp_path):
    require_fuse()
    path = Path(watched.env["XDG_STATE_HOME"], "emberfs/mount.log")
    watched.run("mount", tmp_path, "--detach", "--metrics=127.0.0.1:0")
    try:
        record = parse(wait_until(path.read_text, "it logs").splitlines()[0])
        assert record["service"] == f"mount:{tmp_path}"
        fill(path)
        wait_until(lambda: is_rotated(path), "it is rotated")
        assert Path(f"{path}.1").stat().st_mode & 0o077 == 0
    finally:
        subprocess.run(["fusermount3", "-uz", tmp_path], check=True)


def test_a_long_log_is_cut_under_its_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 4)
    path = tmp_path / "meta-1.log"
    with path.open("ab", buffering=0) as writer:
        writer.write(b"earlier")
        logs.trim_log(path)
        writer.write(b"now")
    assert path.read_bytes() == b"now"
    assert (tmp_path / "meta-1.log.1").read_bytes() == b"earlier"


def test_last_words_are_found_in_a_log_that_was_rotated_since_the_start(tmp_path):
    path = tmp_path / "storage-1.log"
    fill(path)
    with (tmp_path / "lock").open("w") as lock:
        child = Child("storage-1", "storage", ["--nonsense"], {}, path, lock.fileno())
        wait_until(lambda: child.tend() or child.failure, "it has failed")
    assert "--nonsense" in child.failure
