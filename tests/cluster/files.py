"""Files that one container writes through its mount, and that any other can verify."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.docker import docker

WRITER = Path(__file__).with_name("writer.py")


class Files:
    def __init__(self, scratch):
        self.sums = []
        self._list = scratch / "sums"

    @contextmanager
    def writing(self, container, name):
        """Yields a function that waits for ten more files. A write that fails, fails the test."""
        directory = f"/mnt/ember/{name}"
        command = ["docker", "exec", container, "python3", "-c", WRITER.read_text(), directory]
        writer = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

        def wait_for_progress():
            # What is listed already may be from before.
            begun = int(docker("exec", container, "sh", "-c", f"ls {directory} | wc -l"))
            while not (self.sums[-1].endswith(f"/{name}/{begun + 10}\n")):
                take_line()

        def take_line():
            self.sums.append(line := writer.stdout.readline())
            assert line, "the writer has failed"

        try:
            take_line()
            wait_for_progress()
            yield wait_for_progress
            docker("exec", container, "touch", f"{directory}/stop")
            self.sums += writer.stdout.readlines()
            assert writer.wait() == 0
        finally:
            writer.kill()
            writer.wait()
            writer.stdout.close()

    def verify(self, container):
        self._list.write_text("".join(self.sums))
        with self._list.open() as sums:
            checked = docker(
                "exec", "-i", container, "sha256sum", "--check", "--strict", stdin=sums
            )
        assert checked.count(": OK\n") == len(self.sums) > 0
