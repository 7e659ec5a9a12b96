"""`emberfs top`."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import threading

import pytest

from emberfs.cli.watch.figures import figures
from emberfs.cli.watch.readings import Reading
from emberfs.cli.watch.view import print_figures
from emberfs.proto import manager_pb2 as pb
from emberfs.runtime.tally import BOUNDS_SECONDS, Tally
from tests.support.cluster import wait_until


def disk(number, **fields):
    fields = {"state": "up", "name": f"disk-{number}", **fields}
    return pb.Service(role=pb.STORAGE, address=f"host:{number}", **fields)


def reading(now, reads, started=0.0):
    """Each is of 1000 bytes, and has taken between 1 and 2.5 ms."""
    tally = Tally(sent_bytes=1000 * reads)
    tally.buckets[BOUNDS_SECONDS.index(0.0025)] = reads
    return Reading(started, now, {"Read": tally})


def test_it_shows_the_traffic_of_a_real_cluster_to_a_user(watched):
    stop = threading.Event()

    def work():
        with watched.connect() as fs:
            while not stop.is_set():
                fs.write_files({"/busy": b"x" * 65536})
                fs.read_files(["/busy"])

    def busy():
        done = watched.run("top", "--json", "--interval", 0.5, "--token", watched.reader)
        shown = json.loads(done.stdout)
        return all(shown[kind]["per_second"] for kind in ("reads", "writes", "metadata")) and shown

    worker = threading.Thread(target=work)
    worker.start()
    try:
        shown = wait_until(busy, "there is traffic")
    finally:
        stop.set()
        worker.join()
    for each in (shown["reads"], shown["writes"]):
        assert each["bytes_per_second"] / each["per_second"] == pytest.approx(65536, rel=0.5)
        assert 0 < each["p50_seconds"] <= each["p99_seconds"]
    assert shown["space"]["used_bytes"] > 0
    [dead] = [each for each in shown["services"] if each["id"] == watched.odd_name]
    assert dead["calls"] is None


def test_without_a_terminal_it_prints_once(watched, places):
    text = watched.run("top", "--interval", 0.1).stdout
    assert set(places) <= {line.split()[0] for line in text.splitlines() if line}
    assert "\x1b" not in text


def test_on_a_terminal_it_redraws_until_q_and_restores_it(watched):
    ours, theirs = pty.openpty()
    settings, seen = termios.tcgetattr(theirs), bytearray()

    def has_shown(text, times=1):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return seen.count(text) >= times

    command = [sys.executable, "-m", "emberfs", "top", "--interval=0.1"]
    env = {**watched.env, "TERM": "xterm"}
    process = subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        wait_until(lambda: has_shown(b"storage-3", 2), "it has drawn twice")
        os.write(ours, b"q")
        wait_until(lambda: has_shown(b"\x1b[?1049l"), "it has left its screen")
        assert process.wait(60) == 0
        assert termios.tcgetattr(theirs) == settings
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_rates_cover_the_interval_and_skip_a_service_that_restarted():
    status = pb.Status(services=[disk(1), disk(2)])
    before = {"host:1": reading(10, 500), "host:2": reading(10, 500)}
    after = {"host:1": reading(12, 700), "host:2": reading(12, 900, started=11.0)}
    shown = figures(status, before, after, stale=False)
    assert shown["reads"] == {
        "per_second": 100,
        "bytes_per_second": 100_000,
        "errors_per_second": 0,
        "p50_seconds": pytest.approx(0.00175),
        "p99_seconds": pytest.approx(0.002485),
    }
    assert shown["services"][1]["calls"] is None


def test_of_hundreds_of_disks_those_in_trouble_and_the_busiest_fill_the_screen(capsys):
    disks = [*map(disk, range(500)), disk(500, state="down", name="dead\x1b[2J"), disk(501)]
    copying = pb.Copying(running=2, waiting=5, left_bytes=120 << 20, bytes_per_second=1 << 20)
    before = {f"host:{number}": reading(0, 0) for number in range(500)}
    after = {f"host:{number}": reading(1, number) for number in range(500)}
    after["host:501"] = "no answer in time"
    status = pb.Status(services=disks, copying=copying)
    print_figures(figures(status, before, after, stale=False), most_lines=24)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 24
    assert "2 replicas copying, 5 waiting, 120 MiB left, 2.0 min at 1 MiB/s" in lines[4]
    assert [line.split()[:2] for line in lines[8:11]] == [
        ["dead\\x1b[2J", "down"],
        ["disk-501", "silent"],
        ["disk-499", "up"],
    ]
    assert lines[-1].startswith("and 487 more")
