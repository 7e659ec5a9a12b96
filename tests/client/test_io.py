"""Files behave as the objects of `io` do."""

import errno
import gc
import io
import os
import pickle
import tarfile
import zipfile
from random import Random

import numpy as np
import pytest

from emberfs.client.api import arguments
from tests.client.checks import raises

DATA = Random(0).randbytes(700_000)


@pytest.mark.parametrize("buffering", [-1, 0, 100])
def test_buffered_calls_in_any_order_match_a_file_in_memory(fs, other, home, buffering):
    random, model = Random(buffering), io.BytesIO(DATA)
    fs.write_files({home / "f": DATA})

    def readinto(file, size):
        return file.readinto(out := bytearray(size)), out

    with fs.open(home / "f", "r+b", buffering) as file:
        for step in range(400):
            size = random.choice([0, 1, 7, 300, 9000, 40_000, 300_000])
            offset, data = random.randrange(len(DATA)), random.randbytes(size)
            call, *arguments = random.choice(
                [
                    *[(lambda f, n: f.read(n), size)] * 3,
                    *[(lambda f, n: f.readline(n), random.choice([-1, size]))] * 3,
                    *[(lambda f, d: f.write(d), data)] * 2,
                    (readinto, size),
                    (lambda f: next(f, None),),
                    (lambda f, n: f.seek(n), offset),
                    (lambda f, n: f.seek(-min(n, f.tell()), os.SEEK_CUR), size),
                    (lambda f, n: f.seek(-n, os.SEEK_END), size),
                ]
            )
            assert call(file, *arguments) == call(model, *arguments), step
            assert file.tell() == model.tell(), step
    assert other.read_files([home / "f"]) == [model.getvalue()]


def test_positioned_calls_see_buffered_writes_and_leave_the_position(fs, home):
    with fs.open(home / "f", "w+b") as file:
        file.write(b"hello world")
        assert file.pread(99, 6) == b"world"
        file.seek(0)
        assert file.read(2) == b"he"
        assert file.pwrite(b"LLO", 2) == 3
        assert (file.peek()[:3], file.read1(3), file.tell()) == (b"LLO", b"LLO", 5)
        assert (file.preadinto(out := bytearray(4), 9), out) == (2, b"ld\0\0")


def test_lines_of_any_length_come_whole(fs, home):
    lines = [b"x" * size + b"\n" for size in (0, 5, 8191, 8192, 3 << 20, 1, 70_000)] + [b"end"]
    with fs.open(home / "f", "wb") as file:
        file.writelines(lines)
    with fs.open(home / "f", "rb") as file:
        assert list(file) == lines
        assert file.readline() == b""


def test_text_is_utf_8_with_universal_newlines(fs, other, home):
    with fs.open(home / "f", "w", newline="\r\n") as file:
        assert isinstance(file, io.TextIOBase)
        assert (file.name, file.mode) == (str(home / "f"), "w")
        print("grüße", file=file)
        file.fsync()
        assert other.read_files([home / "f"]) == ["grüße\r\n".encode()]
    with fs.open(home / "f", "a", encoding="latin-1") as file:
        file.write("é")
    with fs.open(home / "f", errors="replace") as file:
        assert list(file) == ["grüße\n", "\ufffd"]


def test_a_reader_at_the_end_sees_what_another_client_appends(fs, other, home):
    with fs.open(home / "log", "ab") as log, other.open(home / "log", "rb") as tail:
        for line in (b"one\n", b"two\n"):
            assert tail.readline() == b""
            log.write(line)
            log.fsync()
            assert tail.readline() == line


@pytest.mark.parametrize("size", [100, 1 << 20, 9 << 20])
def test_the_buffer_may_be_reused_once_write_returns(fs, other, home, size):
    buffer = np.zeros(size, np.uint8)
    with fs.open(home / "f", "wb") as file:
        for value in (1, 2):
            buffer[:] = value
            assert file.write(buffer) == size
        buffer[:] = 9
    assert other.read_files([home / "f"]) == [b"\1" * size + b"\2" * size]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *[(mode, {}) for mode in ("", "ww", "rw", "wbt", "wbb", "w++", "wU")],
        ("wb", {"encoding": "utf-8"}),
        ("w", {"buffering": 0}),
        ("wb", {"buffering": 1.5}),
        ("w", {"newline": "x"}),
        ("w", {"encoding": "no such"}),
        ("w", {"encoding": "hex"}),
    ],
)
def test_a_bad_open_does_not_empty_the_file(fs, home, mode, options):
    fs.write_files({home / "f": b"kept"})
    with pytest.raises((ValueError, LookupError, TypeError)):
        fs.open(home / "f", mode, **options)
    assert fs.read_files([home / "f"]) == [b"kept"]


@pytest.mark.parametrize("status", ["/proc/self/status", os.devnull, "/proc/absent"])
def test_the_umask_applies_whatever_proc_offers(fs, home, monkeypatch, status):
    monkeypatch.setattr(arguments, "_PROCESS_STATUS", status)
    before = os.umask(0o027)
    try:
        fs.open(home / "f", "wb").close()
    finally:
        assert os.umask(before) == 0o027
    assert fs.stat(home / "f").st_mode & 0o777 == 0o640


def test_misuse_raises_as_io_does(fs, home):
    with fs.open(home / "f", "wb") as writer, fs.open(home / "f", "rb") as reader:
        for call in (writer.read, writer.readline, reader.truncate, reader.fileno):
            raises(io.UnsupportedOperation, call)
        raises(io.UnsupportedOperation, reader.write, b"")
        raises(TypeError, writer.write, "text")
        raises(TypeError, reader.readinto, b"immutable")
        raises(TypeError, reader.seek, 1.5)
        assert raises(OSError, reader.pread, 1, -1).value.errno == errno.EINVAL
        assert raises(OSError, writer.pwrite, b"xx", 2**63 - 2).value.errno == errno.EFBIG
    for call in (reader.read, reader.tell, reader.readline, writer.flush, writer.fsync):
        raises(ValueError, call).match("closed file")
    raises(ValueError, writer.write, b"x").match("closed file")
    writer.close()


def test_libraries_take_the_files_for_local_ones(fs, home):
    array = np.arange(100_000).reshape(100, -1)
    with fs.open(home / "f", "wb") as file:
        np.savez(file, array=array)
    with fs.open(home / "f", "rb") as file:
        assert zipfile.ZipFile(file).testzip() is None
        file.seek(0)
        assert (np.load(file)["array"] == array).all()
    with fs.open(home / "f", "wb") as file:
        np.save(file, array)
        pickle.dump(array, file, protocol=5)
    with fs.open(home / "f", "rb") as file:
        assert (np.load(file) == array).all() and (pickle.load(file) == array).all()
    with fs.open(home / "f", "wb") as file, tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(__file__, "member")
    with fs.open(home / "f", "rb") as file, tarfile.open(fileobj=file) as tar:
        assert tar.getnames() == ["member"]


@pytest.mark.parametrize(("mode", "data"), [("w", "kept"), ("wb", b"kept")])
def test_a_file_that_is_dropped_is_closed(fs, other, home, mode, data):
    fs.open(home / "f", mode).write(data)
    assert other.read_files([home / "f"]) == [b"kept"]


def test_a_file_and_client_that_die_in_a_cycle_lose_nothing(cluster, fs, home):
    cycle = [cluster.connect().open(home / "f", "w")]
    cycle[0].write("kept")
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert fs.read_files([home / "f"]) == [b"kept"]


def test_a_file_that_is_collected_on_the_clients_thread_loses_nothing(fs, python, home):
    python("""
        import gc
        from emberfs.client.blocking.loop import run

        async def collect():
            gc.collect()

        gc.disable()
        fs = emberfs.connect()
        cycle = [fs.open(HOME + "/f", "w")]
        cycle[0].write("kept")
        cycle.append(cycle)
        del cycle
        run(collect())
    """)
    assert fs.read_files([home / "f"]) == [b"kept"]


def test_closing_the_client_closes_its_files(cluster, fs, home):
    with cluster.connect() as client:
        file = client.open(home / "f", "w")
        file.write("kept")
    assert file.closed
    assert fs.read_files([home / "f"]) == [b"kept"]
    assert raises(OSError, client.stat, home).value.errno == errno.ENOTCONN


def test_memory_stays_bounded_while_much_is_written_and_read(fs, python, home):
    fs.set_layout(home, chunk_bytes=1 << 20, replicas=1)
    done = python("""
        def peak_mib():
            with open("/proc/self/status") as status:
                return int(status.read().split("VmHWM:")[1].split()[0]) >> 10

        fs, piece = emberfs.connect(), bytearray(b"x" * 100_000)
        before = peak_mib()
        with fs.open(HOME + "/f", "wb") as file:
            for _ in range(4000):
                file.write(piece)
        with fs.open(HOME + "/f", "rb") as file:
            while file.readinto(piece):
                pass
        fs.write_files((f"{HOME}/{number}", piece) for number in range(3000))
        print(peak_mib() - before)
    """)
    assert int(done.stdout) < 200
