"""Real database servers on loopback, each with a directory and a port of its own."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from emberfs.cli.services.engine import choose_engine
from emberfs.kv.foundationdb import load_binding
from tests.support.cluster import wait_until

PASSWORD = "hunter2@/x"
CLUSTER_FILE_VARIABLE = "EMBERFS_TEST_FDB_CLUSTER_FILE"
SERVER_VARIABLE = "EMBERFS_TEST_FDBSERVER"


def open_store(url, role="meta", directory=None):
    return choose_engine(url).opener(role, directory)()


class _Server:
    def __init__(self):
        # Not under pytest's directory, which a server that runs as another user cannot enter.
        self.directory = Path(tempfile.mkdtemp(prefix="emberfs-database-"))
        self.process = None
        # Held, so that nobody is given the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]

    def __enter__(self):
        try:
            self._create()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stop()
        self._reservation.close()
        shutil.rmtree(self.directory)

    def pause(self):
        """Stops every process of the server, and returns their ids."""
        os.kill(self.process.pid, signal.SIGSTOP)
        wait_until(lambda: _stat(self.process.pid)[0] == "T", "the server has stopped")
        everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
        children = [pid for pid in everyone if _stat(pid)[1] == str(self.process.pid)]
        for pid in children:
            os.kill(pid, signal.SIGSTOP)
        return [*children, self.process.pid]

    def kill(self):
        pids = self.pause()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.process = None
        wait_until(lambda: all(_stat(pid)[0] in "ZX" for pid in pids), "the server is gone")

    def revive(self):
        """From whatever state a test has left it in."""
        if self.process and _stat(self.process.pid)[0] == "T":
            self.kill()
        if not self.process:
            self.start()

    def _launch(self, command, **options):
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd="/", **options)

    def _check_running(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()


class PostgresServer(_Server):
    # Its defaults are the worst that an administrator could choose for us.
    SETTINGS = (
        "synchronous_commit=off",
        "wal_writer_delay=10s",
        "default_transaction_isolation=serializable",
        "listen_addresses=127.0.0.1",
        "unix_socket_directories=",
        "shared_buffers=32MB",
        "lc_messages=C",
    )

    def __init__(self):
        debians = glob.glob("/usr/lib/postgresql/*/bin/initdb")
        if not (initdb := shutil.which("initdb") or max(debians, default=None)):
            pytest.skip("PostgreSQL's server is not installed; `make test-engines` installs it")
        super().__init__()
        self._programs = Path(initdb).resolve().parent
        self._account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)

    def url(self, prefix="default", *, database="postgres", user="ember", port=None):
        server = f"{user}:{quote(PASSWORD, safe='')}@127.0.0.1:{port or self.port}"
        return f"postgresql://{server}/{database}?prefix={prefix}"

    def sql(self, statement, *values, database="postgres"):
        url = self.url(database=database).partition("?")[0]
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        settings = [f"--{each}" for each in (*self.SETTINGS, f"port={self.port}")]
        command = [self._programs / "postgres", "-D", self.directory / "data", *settings]
        self._launch(command, **self._account)
        wait_until(self._answers, "PostgreSQL answers")

    def _answers(self):
        self._check_running()
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")

    def _create(self):
        (secret := self.directory / "password").write_text(PASSWORD)
        secret.chmod(0o644)
        command = [self._programs / "initdb", "-D", self.directory / "data", "--no-sync"]
        command += ["-U", "ember", "-A", "scram-sha-256", f"--pwfile={secret}"]
        command += ["--no-locale", "--encoding=UTF8"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/", **self._account)
        self.start()

    def _stop(self):
        if self.process:
            # Unlike SIGKILL, this frees its shared memory.
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()


class FoundationCluster:
    """It may be somebody else's, so the tests touch only prefixes of their own in it."""

    def __init__(self, cluster_file):
        self.cluster_file = Path(cluster_file).absolute()

    def url(self, prefix="default"):
        return f"fdb://{quote(str(self.cluster_file))}?prefix={prefix}"

    def forget(self, prefix):
        database = load_binding().open(bytes(self.cluster_file))
        database.options.set_transaction_timeout(60_000)
        database.clear_range_startswith(f"emberfs/{prefix}/".encode())


class FoundationServer(_Server, FoundationCluster):
    def __init__(self):
        if not (program := os.environ.get(SERVER_VARIABLE)):
            pytest.skip(f"optional: set {SERVER_VARIABLE} to an installed fdbserver")
        super().__init__()
        self._program = Path(program).absolute()
        self.cluster_file = self.directory / "fdb.cluster"

    def start(self):
        self._start_process()
        wait_until(lambda: self._command("get ready").returncode == 0, "FoundationDB answers")

    def _start_process(self):
        places = ["-C", self.cluster_file, "-d", self.directory / "data", "-L", self.directory]
        self._launch([self._program, "-p", f"127.0.0.1:{self.port}", *places])

    def _command(self, command):
        self._check_running()
        program = shutil.which("fdbcli", path=self._program.parent) or "fdbcli"
        arguments = ["-C", self.cluster_file, "--no-status", "--timeout", "60", "--exec", command]
        return subprocess.run([program, *arguments], capture_output=True, text=True)

    def _create(self):
        self.cluster_file.write_text(f"test:port{self.port}@127.0.0.1:{self.port}\n")
        self._start_process()
        done = self._command("configure new single ssd; get ready")
        assert done.returncode == 0, done.stdout + done.stderr

    def _stop(self):
        if self.process:
            self.kill()


def _stat(pid):
    """The process's state and its parent."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return ["X", ""]
