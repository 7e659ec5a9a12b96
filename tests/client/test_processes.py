"""Threads, fork, pickle and exit."""

import copy
import errno
import fcntl
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

import emberfs
from tests.client.checks import raises
from tests.support.cluster import wait_until

DATA = Random(0).randbytes(1 << 20)


def test_threads_share_a_client_and_a_file(fs, home):
    records = [b"%07d\n" % number for number in range(40_000)]
    with ThreadPoolExecutor(8) as pool:
        with fs.open(home / "f", "wb", 4096) as file:
            list(pool.map(file.writelines, (records[start::8] for start in range(8))))
        with fs.open(home / "f", "rb", 1000) as file:
            parts = list(pool.map(list, [file] * 8))
            assert sorted(line for part in parts for line in part) == records
            assert sorted(pool.map(lambda n: file.pread(8, 8 * n), range(200))) == sorted(
                file.read_ranges(range(0, 1600, 8), 8)
            )


def test_a_pickled_file_is_the_same_file_at_the_same_position(fs, home):
    fs.write_files({home / "f": "ü1\nü2\n".encode()})
    with fs.open(home / "f", "rb") as binary, fs.open(home / "f") as text:
        binary.read(2)
        text.readline()
        fs.rename(home / "f", home / "moved")
        fs.write_files({home / "f": b"another"})
        for duplicate in (copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))):
            with duplicate(binary) as file:
                assert file.read(2) == b"1\n"
        with pickle.loads(pickle.dumps(text)) as file:
            assert file.read() == "ü2\n"
        assert binary.read(1) == b"1"
    raises(ValueError, pickle.dumps, binary)
    with fs.open(home / "f", "ab") as file:
        raises(TypeError, pickle.dumps, file)


def test_a_pickle_holds_the_token_only_if_the_program_gave_it(cluster, fs, home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    monkeypatch.setenv("EMBERFS_TOKEN", cluster.token)
    with emberfs.connect(cluster.url) as found:
        pickled = pickle.dumps(found)
    assert cluster.token.encode() not in pickled and cluster.token not in repr(fs)
    with pickle.loads(pickled) as copied:
        assert copied.isdir(home)
    monkeypatch.delenv("EMBERFS_TOKEN")
    with pickle.loads(pickled) as copied:
        raises(PermissionError, copied.isdir, home).match("set EMBERFS_TOKEN")
    with pickle.loads(pickle.dumps(fs)) as copied:
        assert copied.isdir(home)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_read_and_their_unclosed_files_are_kept(fs, home, python, method):
    fs.write_files({home / "f": DATA})
    source = """
        import multiprocessing, os, sys
        from random import Random

        DATA = Random(0).randbytes(1 << 20)

        def work(fs, file, number):
            global left_open
            assert file.read(10) == DATA[5:15]
            assert file.read_ranges([number, 900_000], 3) == [DATA[number:][:3], DATA[900_000:][:3]]
            left_open = fs.open(f"{HOME}/{number}", "w")
            left_open.write("kept")

        if __name__ == "__main__":
            fs = emberfs.connect()
            del os.environ["EMBERFS_TOKEN"], os.environ["XDG_STATE_HOME"]
            file = fs.open(HOME + "/f", "rb")
            file.read(5)
            context = multiprocessing.get_context(sys.argv[1])
            workers = [context.Process(target=work, args=(fs, file, n)) for n in range(2)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
                assert worker.exitcode == 0
            assert file.read() == DATA[5:]
    """
    python(source, method)
    assert fs.read_files([home / "0", home / "1"]) == [b"kept", b"kept"]


def test_a_fork_amid_requests_works_and_its_exit_leaves_the_parent_alone(fs, home, python):
    fs.write_files({home / "f": DATA})
    python(f"""
        import fcntl, gc, os, signal, sys, threading, warnings
        from random import Random

        warnings.simplefilter("ignore", DeprecationWarning)
        DATA = Random(0).randbytes(1 << 20)
        url = os.environ["EMBERFS_CLUSTER"].replace("127.0.0.1", "localhost")
        fs = emberfs.connect(url)
        file, log = fs.open(HOME + "/f", "rb"), fs.open(HOME + "/log", "ab")
        log.flock(fcntl.LOCK_EX)
        log.write(b"once")
        stop = threading.Event()

        def keep_reading():
            while not stop.is_set():
                file.seek(0)
                assert file.read() == DATA

        thread = threading.Thread(target=keep_reading)
        thread.start()
        for number in range(6):
            if not (child := os.fork()):
                signal.alarm(100)
                file.seek(number)
                assert file.read(300_000) == DATA[number:][:300_000]
                try:
                    log.write(b"from the child")
                except OSError as error:
                    assert error.errno == {errno.EBADF}
                else:
                    sys.exit("an inherited file was written")
                if number % 2:
                    fs.close()
                    del fs, file, log
                    gc.collect()
                sys.exit()
            if os.waitpid(child, 0)[1]:
                os._exit(1)
        stop.set()
        thread.join()
        try:
            fs.open(HOME + "/log", "rb").flock(fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            log.write(b" only")
    """)
    assert fs.read_files([home / "log"]) == [b"once only"]


def test_files_left_open_at_exit_are_kept_and_unlocked(fs, home, python):
    source = """
        import fcntl, sys
        file = emberfs.connect().open(HOME + "/f", "w")
        file.write("kept")
        reader = emberfs.connect().open(HOME + "/f", "rb")
        reader.flock(fcntl.LOCK_EX)
        sys.exit()
    """
    python(source)
    with fs.open(home / "f") as file:
        file.flock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert file.read() == "kept"


def test_exit_handlers_may_write_and_daemon_threads_end_quietly(fs, home, python):
    python("""
        import atexit, threading

        def save():
            global late
            assert emberfs.connect().read_files([log.name]) == [b"before "]
            log.write("and after")
            late = fs.open(HOME + "/late", "w")
            late.write("kept")

        def keep_writing(name):
            with fs.open(f"{HOME}/{name}", "wb") as file:
                file.write(b"x")
                started.wait()
                while True:
                    file.write(b"x")
                    file.flush()

        atexit.register(save)
        fs = emberfs.connect()
        log = fs.open(HOME + "/log", "w")
        log.write("before ")
        started = threading.Barrier(3)
        for name in "ab":
            threading.Thread(target=keep_writing, args=(name,), daemon=True).start()
        started.wait()
    """)
    log, late, written = fs.read_files([home / "log", home / "late", home / "a"])
    assert (log, late, set(written)) == (b"before and after", b"kept", set(b"x"))


def test_dropped_clients_give_their_sockets_back(cluster, home):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    for _ in range(5):
        cluster.connect().open(home / "f", "wb").write(b"x")
    wait_until(lambda: descriptors() <= before, "the sockets are closed")
