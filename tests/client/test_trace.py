import asyncio
import gzip
import json
import multiprocessing
import os
import threading

import pytest

import emberfs
from emberfs import aio
from emberfs.client import recording
from emberfs.net.client import FrameChannels


def calls(events, phase="X"):
    return [(event["name"], event["args"]) for event in events if event["ph"] == phase]


def test_calls_are_recorded_with_their_paths_sizes_and_errors(fs, home, tmp_path):
    path = f'{home}/a \n"b'
    with emberfs.trace(tmp_path / "trace.json") as trace:
        with fs.open(path, "wb") as file:
            file.pwrite(b"x" * 5000, 0)
        assert fs.read_ranges([path, path], [0, 9], [7, 100])
        with pytest.raises(FileNotFoundError):
            fs.stat(f"{home}/absent")
    fs.stat(home)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events == trace.events
    assert calls(events) == [
        ("emberfs.open", {"path": path}),
        ("emberfs.pwrite", {"path": path, "bytes": 5000}),
        ("emberfs.close", {"path": path}),
        ("emberfs.read_ranges", {"bytes": 107}),
        ("emberfs.stat", {"path": f"{home}/absent", "error": "FileNotFoundError"}),
    ]
    assert {e["tid"] for e in events if e["ph"] == "X"} == {threading.get_native_id()}
    moved = [(name, args["bytes"]) for name, args in calls(events, "b") if args["bytes"]]
    assert moved == [("Storage/Write", 5000), ("Storage/Read", 107)]
    [batch] = [event for event in events if event["name"] == "emberfs.read_ranges"]
    for event in events:
        if event["name"] == "Storage/Read":
            assert batch["ts"] <= event["ts"] <= batch["ts"] + batch["dur"]


async def test_overlapping_coroutines_get_a_begin_and_an_end_each(cluster):
    async with await aio.connect(cluster.url, token=cluster.token) as client:
        with emberfs.trace() as trace:
            await asyncio.gather(*(client.stat("/") for _ in range(3)))
    stats = [(e["id"], e["ph"]) for e in trace.events if e["name"] == "emberfs.stat"]
    assert len(stats) == len(set(stats)) == 6
    assert len({number for number, _ in stats}) == 3


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_workers_calls_are_in_its_parents_trace(fs, home, method):
    with emberfs.trace() as trace:
        worker = multiprocessing.get_context(method).Process(
            target=exec, args=("fs.listdir(home)", {"fs": fs, "home": home})
        )
        worker.start()
        worker.join()
    [event] = [event for event in trace.events if event["name"] == "emberfs.listdir"]
    assert (event["pid"], event["args"]) == (worker.pid, {"path": str(home)})


def test_a_worker_that_outlives_the_trace_stops_recording(fs):
    ended, says_so = os.pipe()
    with emberfs.trace():
        if not (child := os.fork()):
            try:
                os.read(ended, 1)
                fs.stat("/")
            finally:
                os._exit(recording.spool is not None)
    os.write(says_so, b".")
    assert os.waitpid(child, 0)[1] == 0


def test_nothing_stays_wrapped_when_it_is_off():
    def methods():
        return aio.Client.stat, aio.Client.open, aio.File.pread, FrameChannels.call

    before = methods()
    with pytest.raises(KeyError), emberfs.trace():
        assert not set(methods()) & set(before)
        with pytest.raises(RuntimeError, match="already"), emberfs.trace():
            pass
        raise KeyError
    assert (methods(), recording.spool) == (before, None)


def test_a_long_trace_is_cut_with_a_warning(fs, monkeypatch):
    monkeypatch.setattr(recording, "MAX_SPOOL_BYTES", 1000)
    with pytest.warns(RuntimeWarning, match="size limit"), emberfs.trace() as trace:
        for _ in range(100):
            fs.stat("/")
    assert 0 < len(calls(trace.events)) < 20


def test_a_profile_keeps_its_events_and_lends_its_clock(fs, tmp_path):
    with emberfs.trace() as trace:
        fs.stat("/")
    trace.save(tmp_path / "own.json")
    own = json.loads((tmp_path / "own.json").read_text())
    theirs = {"baseTimeNanoseconds": own["baseTimeNanoseconds"] - 7000, "traceEvents": [{"ts": 1}]}
    profile = tmp_path / "profile.json.gz"
    profile.write_bytes(gzip.compress(json.dumps(theirs).encode("utf-8-sig")))
    trace.save(profile, profile=profile)
    merged = json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]
    assert [event["ts"] for event in merged] == pytest.approx(
        [1] + [event["ts"] + 7 for event in own["traceEvents"]]
    )
    profile.write_bytes(cut := profile.read_bytes()[:30])
    with pytest.raises(ValueError, match="not a whole Chrome trace"):
        trace.save(profile, profile=profile)
    assert profile.read_bytes() == cut


@pytest.mark.parametrize("name", ["absent/trace.json", "."])
def test_a_path_that_cannot_take_the_trace_is_refused_before_the_work(tmp_path, name):
    with pytest.raises(OSError, match="a trace"), emberfs.trace(tmp_path / name):
        pytest.fail("the block ran")


def test_a_walk_is_not_recorded_as_a_read(fs, home):
    with emberfs.trace() as trace:
        list(fs.walk(home))
    assert {name for name, _ in calls(trace.events)} == {"emberfs.walk"}
