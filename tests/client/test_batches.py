"""Batched reads and writes."""

import array
import asyncio
import ctypes
import errno
import mmap
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import emberfs
from emberfs.chains.chunks import Chunks
from emberfs.client.api import ranges as ranges_module
from emberfs.net.client import FrameChannels
from emberfs.proto import methods
from tests.client.checks import raises

DATA = Random(0).randbytes(1_000_000)


@pytest.fixture
def file(fs, home):
    fs.write_files({home / "f": DATA})
    with fs.open(home / "f", "rb") as opened:
        yield opened


def before_first_read(monkeypatch, act):
    """Runs `act` when the files of a batch have been looked up, and nothing is read yet."""
    read = Chunks.read

    async def delayed(*arguments):
        monkeypatch.setattr(Chunks, "read", read)
        await asyncio.to_thread(act)
        return await read(*arguments)

    monkeypatch.setattr(Chunks, "read", delayed)


def test_ranges_come_back_in_order_whatever_their_size(file, monkeypatch):
    monkeypatch.setattr(ranges_module, "STAGING_BYTES", 200_000)
    random = Random(1)
    lengths = random.choices([0, 1, 4096, 5000, 70_000, 300_000], [9, 9, 9, 9, 2, 1], k=300)
    offsets = [random.randint(0, len(DATA) - length) for length in lengths]
    expected = [DATA[o : o + n] for o, n in zip(offsets, lengths, strict=True)]
    assert file.read_ranges(offsets, lengths) == expected
    out = bytearray(b"!" * (sum(lengths) + 3))
    assert file.readinto_ranges(out, offsets, lengths) == sum(lengths)
    assert out == b"".join(expected) + b"!!!"
    out.clear()  # Fails if a view of it is still about.


def test_offsets_may_be_any_integer_sequence(file):
    expected = [DATA[0:3], DATA[2:5], DATA[4:7]]
    for offsets in (range(0, 6, 2), (0, 2, 4), np.arange(6, dtype=">u2")[::2]):
        for lengths in (3, np.int8(3), np.full(3, 3, np.uint64)):
            assert file.read_ranges(offsets, lengths) == expected
    assert file.read_ranges([], []) == file.read_ranges([], 5) == []
    assert file.readinto_ranges(np.empty((0, 3)), [len(DATA)], [0]) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((2, 4), np.float16),
        lambda: np.zeros(2, "datetime64[s]"),
        lambda: np.zeros(2, [("a", ">i4"), ("b", "f4")]),
        lambda: np.zeros((), np.complex128),
        lambda: np.zeros((3, 16), np.uint8)[1],
        lambda: array.array("d", [0, 0]),
        lambda: (ctypes.c_int32 * 4)(),
        lambda: mmap.mmap(-1, 16),
    ],
)
def test_any_contiguous_memory_can_be_read_into(file, make):
    out = make()
    assert file.readinto_ranges(out, [100, 7], 8) == 16
    assert (out.tobytes() if isinstance(out, np.ndarray) else bytes(out)) == (
        DATA[100:108] + DATA[7:15]
    )


def test_a_tensor_can_be_read_into_and_written(fs, home, file):
    torch = pytest.importorskip("torch", reason="optional: torch is not installed")
    tensor = torch.zeros((2, 4), dtype=torch.bfloat16, requires_grad=True)
    assert file.readinto_ranges(tensor, [100], 16) == 16
    fs.write_files({home / "copy": tensor})
    assert fs.read_files([home / "copy"]) == [DATA[100:116]]
    raises(ValueError, file.readinto_ranges, torch.zeros((2, 4)).T, [0], 4)


@pytest.mark.parametrize(
    ("offset", "length"),
    [(len(DATA) - 1, 2), (len(DATA) + 1, 0), (-1, 1), (0, -1), (2**63 - 1, 2**63 - 1)],
)
def test_a_range_outside_the_file_is_named_and_nothing_is_read(file, offset, length):
    out = bytearray(8)
    with pytest.raises(emberfs.RangeError, match=f"range 1 .offset {offset}, ") as caught:
        file.readinto_ranges(out, [0, offset], [4, length])
    assert (caught.value.errno, caught.value.filename) == (errno.EINVAL, file.name)
    assert out == bytes(8)


@pytest.mark.parametrize(
    ("out", "offsets", "lengths", "error"),
    [
        (bytearray(7), [0, 4], 4, ValueError),
        (bytearray(8), [0, 4], [4], ValueError),
        (bytearray(8), [0.0], 4, TypeError),
        (bytearray(8), [0], 4.0, TypeError),
        (bytearray(8), [[0]], 4, TypeError),
        (bytearray(8), [1 << 70], 4, TypeError),
        (bytes(8), [0], 4, TypeError),
        (np.zeros(8, object), [0], 4, TypeError),
        (np.zeros(16, np.uint8)[::2], [0], 4, ValueError),
        (np.zeros((2, 4), np.uint8).T, [0], 4, ValueError),
    ],
)
def test_bad_arguments_are_refused(file, out, offsets, lengths, error):
    raises(error, file.readinto_ranges, out, offsets, lengths)


def test_a_batch_follows_another_clients_growth_and_truncation(file, other):
    with other.open(file.name, "ab") as appender:
        appender.write(b"more")
    assert file.read_ranges([len(DATA)], 4) == [b"more"]
    other.truncate(file.name, 10)
    raises(emberfs.RangeError, file.read_ranges, [0, 500_000], 4)
    assert file.read_ranges([6], 4) == [DATA[6:10]]


def test_a_batch_spans_paths_and_open_files(fs, home, file):
    with fs.open(home / "unsynced", "w+b") as writer:
        writer.write(b"abcdef")
        writer.truncate(200_000)
        writer.write(b"gh")
        files = [file, writer, home / "unsynced", os.fsencode(file.name), file]
        expected = [DATA[1:3], b"gh", b"\0\0", DATA[4:6], DATA[5:7]]
        assert fs.read_ranges(files, [1, 6, 100_000, 4, 5], 2) == expected
    out, files = bytearray(4), [home / "f", home / "unused and absent", home / "unsynced"]
    assert fs.readinto_ranges(out, files, [0, 9], 2, which=[2, 0]) == 4
    assert out == b"ab" + DATA[9:11]
    with pytest.raises(emberfs.RangeError, match=r"range 1 .*unsynced"):
        fs.read_ranges(files, [300_000, 300_000], 2, which=[0, 2])


def test_bad_files_in_a_batch_are_refused(fs, other, home, file):
    raises(TypeError, fs.read_files, file.name)
    raises(TypeError, fs.read_ranges, file.name, [0], 1)
    raises(ValueError, fs.read_files, ["a\0b"])
    raises(ValueError, fs.read_ranges, [file], [0, 1], 1)
    raises(ValueError, fs.read_ranges, [file], [0], 1, which=[-1])
    raises(ValueError, fs.read_ranges, [file], [0], 1, which=[1])
    raises(ValueError, other.read_ranges, [file], [0], 1).match("another client")
    with pytest.raises(IsADirectoryError) as caught:
        fs.read_files([file.name] * 2 + [home] + [home / "absent"] * 2000)
    assert caught.value.filename == str(home)


def test_thousands_of_files_take_few_requests(fs, other, home, monkeypatch):
    calls, call = Counter(), FrameChannels.call

    def counted(self, address, method, *arguments, **options):
        calls[method.number] += 1
        return call(self, address, method, *arguments, **options)

    monkeypatch.setattr(FrameChannels, "call", counted)
    files = {home / str(number): DATA[number : 2 * number] for number in range(2500)}
    fs.write_files(files)
    assert other.read_files(files) == list(files.values())
    assert calls[methods.EXECUTE.number] + calls[methods.READ.number] < 150
    assert calls[methods.WRITE.number] < 300
    assert [entry.stat().st_size for entry in other.scandir(home)] == [
        int(name) for name in other.listdir(home)
    ]


def test_a_large_group_of_small_files_shares_chains_in_runs(fs, home, monkeypatch):
    chains, write = Counter(), Chunks.write

    def counted(self, session, content, *arguments):
        chains[content.chains[0]] += 1
        return write(self, session, content, *arguments)

    monkeypatch.setattr(Chunks, "write", counted)
    files = {home / str(number): DATA[number : number + 4096] for number in range(320)}
    fs.write_files(files)
    assert list(chains.values()) == [64] * 5
    assert fs.read_files(files) == list(files.values())


@pytest.mark.parametrize("last", [b"", b"last", b"the last, and longer than the first"])
@pytest.mark.parametrize("apart", [1, 300])
def test_the_last_name_wins_however_far_it_is_from_the_first(fs, other, home, apart, last):
    between = [(home / str(number), b"x") for number in range(apart)]
    fs.write_files([(home / "same", b"the first"), *between, (home / "same", last)])
    assert other.read_files([home / "same", home / "0"]) == [last, b"x"]


def test_a_bad_name_in_a_group_shifts_no_other_file(fs, home):
    files = {home / "a": b"a", f"{home}/b\0": b"b", home / "c": b"c"}
    with pytest.raises(ValueError, match="null byte"):
        fs.write_files(files)
    assert fs.read_files([home / "a", home / "c"]) == [b"a", b"c"]


def test_files_of_any_size_are_overwritten_and_the_last_name_wins(fs, other, home):
    fs.write_files({home / name: DATA for name in "abc"}, permissions=0o600)
    fs.link(home / "a", home / "same")
    pairs = [("a", b"the longer one"), ("b", b""), ("c", DATA[:70_000]), ("same", b"last")]
    fs.write_files((home / name, data) for name, data in pairs)
    assert other.read_files(home / name for name in "abc") == [b"last", b"", DATA[:70_000]]
    assert other.stat(home / "a").st_mode & 0o777 == 0o600


def test_a_generator_may_reuse_its_buffer_and_call_the_client(fs, home):
    def produce(buffer):
        for number in range(3):
            buffer[:] = number
            fs.mkdir(home / str(number))
            yield home / str(number) / "small", buffer[:5]
            yield home / str(number) / "large", buffer

    fs.write_files(produce(np.zeros(2 << 20, np.uint8)))
    assert fs.read_files([home / "0/small", home / "1/large"]) == [bytes(5), b"\1" * (2 << 20)]


def test_one_bad_path_leaves_no_other_file_empty(fs, home):
    with pytest.raises(FileNotFoundError) as caught:
        fs.write_files({home / "a": b"a", home / "no/b": b"b", home: b"", home / "c": DATA})
    assert caught.value.filename == str(home / "no/b")
    assert fs.read_files([home / "a", home / "c"]) == [b"a", DATA]


def test_whole_files_are_ordered_with_this_clients_unsynced_writes(fs, home):
    with fs.open(home / "f", "wb", 0) as file:
        file.write(b"not synced yet")
        assert fs.read_files([home / "f"]) == [b"not synced yet"]
        file.write(b", nor this")
        fs.write_files({home / "f": b"new"})
    assert fs.read_files([home / "f"]) == [b"new"]


def test_a_chunk_never_has_two_writes_in_flight(fs, home, monkeypatch):
    flying, most, write = Counter(), [], Chunks.write

    def watched(self, session, content, index, spans):
        key = content.id, index
        flying[key] += 1
        most.append(flying[key])
        sent = write(self, session, content, index, spans)
        sent.add_done_callback(lambda _: flying.subtract([key]))
        return sent

    def overwrite(number):
        if number % 2:
            return fs.write_files({home / str(number // 4): b"data"})
        with fs.open(home / str(number // 4), "wb") as file:
            return file.write(b"data")

    monkeypatch.setattr(Chunks, "write", watched)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(overwrite, range(120)))
    assert max(most) == 1
    assert set(fs.read_files(home / str(number) for number in range(30))) == {b"data"}


def test_a_file_that_is_rewritten_during_a_batch_is_not_read_as_zeros(fs, other, file, monkeypatch):
    before_first_read(monkeypatch, lambda: other.write_files({file.name: b"short"}))
    assert fs.read_files([file.name]) == [b"short"]


def test_holes_count_only_if_the_session_outlived_the_read(fs, other, home, monkeypatch):
    fs.write_files({home / "f": b""})
    fs.truncate(home / "f", 10)

    def lose_file_and_session():
        other.remove(home / "f")
        fs._aio._connection._core.sessions.latest.expired = True

    before_first_read(monkeypatch, lose_file_and_session)
    raises(FileNotFoundError, fs.read_files, [home / "f"])
