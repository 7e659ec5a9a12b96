"""Calls that are interrupted, or that the cluster cannot serve."""

import asyncio
import errno
import os
import signal
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from emberfs import aio
from emberfs.chains.chunks import Chunks
from emberfs.chains.reads import Reader
from emberfs.client.blocking.stream import DIRECT_BYTES
from emberfs.client.handle import Handle
from emberfs.client.open_inode import OpenInode
from emberfs.client.record import Record
from emberfs.errors import StaleEpochError
from emberfs.net.client import FrameChannels, _Connection
from emberfs.proto.methods import READ
from tests.client.checks import raises
from tests.support.cluster import wait_until

DATA = b"x" * (16 << 20)


@contextmanager
def paused(cluster, role):
    pids = [service["pid"] for service in cluster.services(role)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def on_first_payload(monkeypatch, act):
    """Acts when a reply has begun to arrive, and the rest of its batch has not."""
    place = _Connection.place_payload

    def placing(self, header):
        monkeypatch.setattr(_Connection, "place_payload", place)
        act()
        return place(self, header)

    monkeypatch.setattr(_Connection, "place_payload", placing)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt_at(point, handler, call):
    """Runs `handler` at one of the calls and returns within `call`, as a signal may.

    Returns False if `call` has fewer such points.
    """
    points = count()

    def step(*_):
        if next(points) == point:
            handler()

    with suppress(KeyboardInterrupt):
        sys.setprofile(step)
        try:
            call()
        finally:
            sys.setprofile(None)
    return next(points) > point


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """Also where the tests were started in the background, with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def big(fs, home):
    fs.set_layout(home, chunk_bytes=1 << 20)
    fs.write_files({home / "big": DATA})
    return home / "big"


def test_ctrl_c_raises_only_when_the_buffer_is_left_alone(fs, big, monkeypatch):
    out, raised = bytearray(len(DATA)), threading.Event()

    def interrupt():
        press_ctrl_c()
        raised.wait(0.3)  # Gives a caller that does not wait the time to run ahead.

    with fs.open(big, "rb") as file:
        on_first_payload(monkeypatch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            file.readinto(out)
        out[:] = bytes(len(out))
        raised.set()
        assert file.read() == DATA
    assert not out.count(b"x")


@pytest.mark.parametrize("length", [4096, 1 << 20])
async def test_a_cancelled_batch_leaves_the_buffer_alone(cluster, big, monkeypatch, length):
    out = bytearray(len(DATA))
    async with await aio.connect(cluster.url, token=cluster.token) as fs:
        file = await fs.open(big)
        task = asyncio.create_task(file.readinto_ranges(out, range(0, len(DATA), length), length))
        on_first_payload(monkeypatch, task.cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
        out[:] = bytes(len(out))
        assert await file.read() == DATA
    assert not out.count(b"x")


def test_ctrl_c_during_a_write_never_stores_the_buffers_later_contents(fs, big, monkeypatch):
    buffer, write = bytearray(b"y" * len(DATA)), Chunks.write
    changed = threading.Event()

    def interrupting(*arguments):
        monkeypatch.setattr(Chunks, "write", write)
        press_ctrl_c()
        changed.wait(0.3)  # Gives a caller that does not wait the time to run ahead.
        return write(*arguments)

    with fs.open(big, "r+b") as file:
        monkeypatch.setattr(Chunks, "write", interrupting)
        with pytest.raises(KeyboardInterrupt):
            file.write(buffer)
        buffer[:] = b"z" * len(DATA)
        changed.set()
    assert b"z" not in fs.read_files([big])[0]


@pytest.mark.filterwarnings("error:Exception ignored in. <function", "ignore:coroutine")
def test_ctrl_c_at_any_point_of_a_flush_drops_no_bytes(fs, home):
    def ctrl_c():
        raise KeyboardInterrupt

    with fs.open(home / "f", "wb") as file:
        for point in count():
            file.write(b"%d " % point)
            if not interrupt_at(point, ctrl_c, file.flush):
                break
    assert fs.read_files([home / "f"]) == [b"".join(b"%d " % n for n in range(point + 1))]


@pytest.mark.parametrize(("buffering", "size"), [(-1, 1), (0, 1), (-1, DIRECT_BYTES)])
def test_a_signal_handler_may_write_amid_a_write(fs, home, buffering, size):
    def log(data):
        file.write(data)
        file.flush()

    handled = []
    with fs.open(home / "f", "wb", buffering) as file:
        for point in count():
            if not interrupt_at(point, lambda: handled.append(log(b"!")), lambda: log(DATA[:size])):
                break
    (data,) = fs.read_files([home / "f"])
    assert (data.count(b"x"), data.count(b"!")) == ((point + 1) * size, len(handled))


async def test_a_cancelled_write_files_leaves_the_client_usable(cluster, home, monkeypatch):
    files, write = {home / str(number): b"data" for number in range(50)}, Chunks.write
    async with await aio.connect(cluster.url, token=cluster.token) as fs:
        task = asyncio.create_task(fs.write_files(files))
        monkeypatch.setattr(Chunks, "write", lambda *given: (task.cancel(), write(*given))[1])
        with pytest.raises(asyncio.CancelledError):
            await task
        await fs.write_files(dict.fromkeys(files, b"newer"))
        assert set(await fs.read_files(files)) == {b"newer"}


def test_an_outage_is_an_error_and_never_an_answer(fragile):
    with fragile.connect(timeout=0.4) as fs, paused(fragile, "meta"):
        raises(TimeoutError, fs.exists, "/")
        raises(TimeoutError, list, fs.walk("/"))
        raises(TimeoutError, fs.rmtree, "/absent", ignore_errors=True)
        raises(TimeoutError, fs.read_files, ["/absent"])


def test_the_attempts_of_a_read_share_its_timeout(fragile, monkeypatch):
    call, granted = FrameChannels.call, []

    def noting(self, address, method, *arguments, **options):
        if method is READ:
            granted.append(options["timeout_seconds"])
        return call(self, address, method, *arguments, **options)

    with fragile.connect() as fs:
        fs.write_files({"/silent": b"data"})
    monkeypatch.setattr(FrameChannels, "call", noting)
    with fragile.connect() as fs, fs.open("/silent", "rb") as file, paused(fragile, "storage"):
        # Only reads are impatient, so that a slow machine cannot fail the opening.
        reader = fs._aio._connection._core.context.chunks._reader
        reader.__init__(reader._runtime, reader._channels, reader._router, 0.2)
        for read in (lambda: file.pread(1, 0), lambda: file.read_ranges([0, 2], 1)):
            granted.clear()
            raises(TimeoutError, read)
            assert 0 < sum(granted) < 0.3


def test_a_read_that_meets_a_truncate_with_no_time_left_times_out(cluster, home, monkeypatch):
    async def stale(self, *_):
        raise StaleEpochError(frozenset())

    for name in ("read", "read_range", "ask_once"):
        monkeypatch.setattr(Reader, name, stale)
    with cluster.connect() as fs:
        fs.write_files({f"{home}/cut": b"data"})
        with fs.open(f"{home}/cut", "rb") as file:
            context = fs._aio._connection._core.context
            usual_seconds = context.timeout_seconds
            object.__setattr__(context, "timeout_seconds", 0.0)
            raises(TimeoutError, file.pread, 1, 0)
            raises(TimeoutError, file.read_ranges, [0, 2], 1)
            object.__setattr__(context, "timeout_seconds", usual_seconds)


def test_a_client_closes_its_files_together(fs, other, home, monkeypatch):
    close, closing, most = Handle.close, set(), []

    async def noting(self):
        closing.add(self)
        most.append(len(closing))
        await close(self)
        closing.discard(self)

    files = [other.open(home / name, "wb") for name in "abc"]
    for file in files:
        file.write(b"kept")
    monkeypatch.setattr(Handle, "close", noting)
    other.close()
    assert max(most) == len(files) and all(file.closed for file in files)
    assert fs.read_files(file.name for file in files) == [b"kept"] * 3


@pytest.mark.parametrize("ending", ["fsync", "close", "client"])
def test_bytes_lost_by_a_flush_also_fail_the_next_sync(other, home, monkeypatch, ending):
    async def timing_out(*_):
        raise TimeoutError(errno.ETIMEDOUT, "no meta server answered")

    file = other.open(home / "log", "ab")
    file.write(b"taken")
    with monkeypatch.context() as patch:
        patch.setattr(OpenInode, "fresh", False)
        patch.setattr(Record, "refresh", timing_out)
        raises(TimeoutError, file.flush)
    end = other.close if ending == "client" else getattr(file, ending)
    assert raises(TimeoutError, end).value.filename == file.name
    end()


def test_closing_the_client_ends_another_threads_call(fragile):
    fs, errors = fragile.connect(), []
    thread = threading.Thread(target=lambda: errors.append(raises(OSError, fs.mkdir, "/d")))
    with paused(fragile, "meta"):
        thread.start()
        wait_until(lambda: fs._aio._connection._core.sessions._opening, "the call has begun")
        fs.close()
        thread.join()
    assert errors[0].match("the client is closed")


def test_a_full_cluster_fails_close_and_write_files(fragile):
    home = f"/{uuid.uuid4().hex}"
    with fragile.connect() as fs:
        fs.mkdir(home)
        with pytest.raises(OSError) as caught, fs.open(f"{home}/f", "wb") as file:
            for _ in range(20):
                file.write(DATA)
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, f"{home}/f")
        assert file.closed
        with pytest.raises(OSError) as caught:
            fs.write_files({f"{home}/{number}": DATA[: 1 << 20] for number in range(30)})
        assert caught.value.errno == errno.ENOSPC
        assert fs.stat(caught.value.filename).st_size == 0
        fs.rmtree(home)
