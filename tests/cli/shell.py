"""Runs the real command, as a user with a home of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SMALL = ("--storage", "1", "--replicas", "1", "--capacity", "256MiB", "--port", "0")


class Shell:
    def __init__(self, home):
        self.home = home
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("EMBERFS_")}
        self.env["XDG_STATE_HOME"] = str(home / "state")
        self.started = []

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [sys.executable, "-m", "emberfs", *map(str, arguments)]
        self.started.append(subprocess.Popen(command, env=self.env, cwd=self.home, **options))
        return self.started[-1]

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=200)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err.decode())

    def ok(self, *arguments):
        done = self.run(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.decode()

    def refuses(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode > 0
        return one_line(done.stderr)

    def services(self):
        return {each["id"]: each for each in json.loads(self.ok("status", "--json"))["services"]}

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
        for marker in self.home.glob("*/url"):
            self.run("down", marker.parent)


def one_line(stderr):
    assert stderr.startswith("error: ") and stderr.endswith("\n"), stderr
    assert stderr[:-1].isprintable(), stderr
    assert "; " in stderr and "unexpected" not in stderr, stderr
    return stderr


def until(condition):
    deadline = time.monotonic() + 120
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return outcome


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
