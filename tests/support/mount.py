"""Real mounts, made through the command line."""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support.cluster import wait_until

START_SECONDS = 60
STOP_SECONDS = 60


@functools.cache
def why_fuse_is_unavailable():
    if importlib.util.find_spec("emberfs.fuse._libfuse") is None:
        return "emberfs was built without the libfuse3 headers"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "/dev/fuse is missing or closed to this user"
    if not shutil.which("fusermount3"):
        return "fusermount3 is not installed"
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    cap_sys_admin = 1 << 21
    if not int(status["CapBnd"], 16) & cap_sys_admin:
        return "this container may not mount (no CAP_SYS_ADMIN)"
    return None


def require_fuse():
    if reason := why_fuse_is_unavailable():
        pytest.skip(reason)


class Mount:
    """`emberfs mount` in the foreground of a child process; a context manager."""

    def __init__(self, cluster, path, *flags):
        require_fuse()
        self.path = Path(path).resolve()
        self.process = None
        self._command = [sys.executable, "-m", "emberfs", "mount", str(self.path), *flags]
        self._cluster = cluster

    def __enter__(self):
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor, log = tempfile.mkstemp(".log", "mount-", self.path.parent)
        self._log = Path(log)
        self.process = subprocess.Popen(
            self._command,
            env=self._cluster.env,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)
        try:
            wait_until(
                lambda: self.mounted() or self.process.poll() is not None,
                "the mount appears",
                START_SECONDS,
            )
            assert self.mounted(), self.log()
        except BaseException:
            self.abort()
            raise
        return self

    def __exit__(self, *_):
        try:
            if self.process.poll() is None:
                self.process.terminate()
                self.process.wait(STOP_SECONDS)
        finally:
            self.abort()
        assert "Traceback" not in self.log(), self.log()

    def log(self):
        return self._log.read_text(errors="replace")

    def mounted(self):
        listed = os.fsencode(self.path).replace(b" ", rb"\040")
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        return any(line.split(b" ")[4] == listed for line in lines)

    def peak_memory_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    def abort(self):
        """Fails every call that waits on the mount, and removes it."""
        self.process.kill()
        if self.mounted():
            # A forced unmount also frees a mount process that is itself stuck in the kernel.
            for command in (["umount", "-c", "-f", "-l"], ["fusermount3", "-uz"]):
                subprocess.run([*command, self.path], capture_output=True, timeout=STOP_SECONDS)
        self.process.wait(STOP_SECONDS)

    @contextlib.contextmanager
    def deadline(self, seconds=120):
        """Aborts the mount if the block takes too long: no signal ends a call that is stuck."""
        timer = threading.Timer(seconds, self.abort)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
