"""Capacity, time to live, the evictor's election, and processes that race or die."""

import math
import multiprocessing
import os
import random
import signal
import time
from dataclasses import replace

from emberfs import Client, aio
from emberfs.workloads.kvcache import KVCache, evictor, writing
from tests.support.cluster import LocalCluster, wait_until
from tests.workloads.kvcache.prompts import (
    BLOCK_BYTES,
    SPACE,
    block_path,
    get,
    prompt,
    put,
    stored_bytes,
)

FORK = multiprocessing.get_context("fork")


def age(fs, path, tokens, seconds):
    then = time.time() - seconds
    for depth in range(len(tokens) // 4):
        fs.utime(block_path(path, tokens, depth), (then, then))


def run_all(work, count):
    processes = [FORK.Process(target=work, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    return processes


def exit_codes(processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_the_least_recently_used_prompt_goes_first_and_from_its_tail(fs, path, open_cache):
    cache = open_cache(capacity_bytes=40 * BLOCK_BYTES)
    oldest, older, new = prompts = [prompt(number, 13) for number in range(3)]
    assert [put(cache, tokens) for tokens in prompts] == [13, 13, 13]
    age(fs, path, oldest, 200)
    age(fs, path, older, 100)
    assert get(cache, oldest) == 13
    assert cache.evict() == 3
    assert [cache.lookup(SPACE, tokens) // 4 for tokens in (oldest, older, new)] == [13, 10, 13]


def test_a_prefix_that_grew_in_several_puts_loses_its_tail_first(open_cache):
    cache = open_cache(capacity_bytes=1 << 20)
    for blocks in (3, 6, 12):
        put(cache, prompt(1, blocks))
    assert open_cache(capacity_bytes=10 * BLOCK_BYTES).evict() == 3
    assert get(cache, prompt(1, 12)) == 9


def test_a_block_that_is_used_after_the_scan_is_spared(fs, path, open_cache, monkeypatch):
    cache, scan = open_cache(capacity_bytes=10 * BLOCK_BYTES), evictor.Evictor._scan
    for number in range(10):
        put(cache, prompt(number, 1))

    def scan_then_use(self):
        scan(self)
        fs.utime(block_path(path, prompt(0, 1), 0))

    monkeypatch.setattr(evictor.Evictor, "_scan", scan_then_use)
    assert cache.evict() == 1
    assert [get(cache, prompt(number, 1)) for number in range(3)] == [1, 0, 1]


def test_expired_blocks_miss_at_once_and_all_go_though_few_fit_in_memory(
    fs, path, open_cache, monkeypatch
):
    monkeypatch.setattr(evictor, "MAX_CANDIDATES", 2)
    cache = open_cache(capacity_bytes=1 << 20, ttl_seconds=1000)
    for number, seconds in enumerate((1001, 500, 1001)):
        put(cache, prompt(number, 5))
        age(fs, path, prompt(number, 5), seconds)
    assert get(cache, prompt(0, 5)) == 0
    assert open_cache(ttl_seconds=math.inf).lookup(SPACE, prompt(0, 5)) == 20
    cache = open_cache(ttl_seconds=1000)
    assert put(cache, prompt(2, 5)) == 5
    assert cache.evict() == 5
    assert [get(cache, prompt(number, 5)) for number in range(3)] == [0, 5, 5]


def test_writers_that_outrun_eviction_skip_puts_and_never_pass_the_capacity(fs, path, open_cache):
    cache = open_cache(capacity_bytes=40 * BLOCK_BYTES)

    def write(number):
        for each in range(5):
            put(cache, prompt(10 * number + each, 4), wait_seconds=0.05)

    assert exit_codes(run_all(write, 4)) == [0] * 4
    assert 0 < stored_bytes(fs, path) == cache.usage().used_bytes <= 40 * BLOCK_BYTES
    assert put(cache, prompt(99, 41), wait_seconds=0) < 36
    assert put(open_cache(evict=True), prompt(100, 8), wait_seconds=90) == 8
    assert stored_bytes(fs, path) <= 40 * BLOCK_BYTES


def test_racing_creators_writers_readers_and_evictors_see_only_right_bytes(fs, path):
    def work(number):
        choices, hits = random.Random(number), 0
        with KVCache(fs, path, capacity_bytes=60 * BLOCK_BYTES, timeout=60) as cache:
            while hits < 60 or cache.usage().removed_blocks < 20:
                hits += get(cache, prompt(choices.randrange(16), 6))
                put(cache, prompt(choices.randrange(16), 6), wait_seconds=0)
                assert stored_bytes(fs, path) <= 60 * BLOCK_BYTES

    assert exit_codes(run_all(work, 3)) == [0] * 3
    assert fs.listdir(path) == ["kvcache"]


def test_a_killed_writer_leaves_no_block_and_its_leftovers_are_cleared(fs, path, cache):
    async def die_halfway(client, files, **_):
        for name, data in files.items():
            async with await client.open(name, "wb") as file:
                await file.pwrite(data[-100:], len(data) - 100)
        os.kill(os.getpid(), signal.SIGKILL)

    def write(_):
        aio.Client.write_files = die_halfway
        put(cache, prompt(1, 3))

    assert exit_codes(run_all(write, 1)) == [-signal.SIGKILL]
    assert get(cache, prompt(1, 3)) == 0
    cache.evict()
    (claim,) = fs.scandir(f"{path}/kvcache/claims")
    fs.utime(claim.path, (0, 0))
    cache.evict()
    assert (fs.listdir(f"{path}/kvcache/claims"), cache.usage().used_bytes) == ([], 0)


def test_eviction_leaves_other_files_alone(fs, path, open_cache):
    put(open_cache(capacity_bytes=1 << 20), prompt(1, 2))
    places = ("", "kvcache/", "kvcache/blocks/", "kvcache/claims/", "kvcache/evictor/")
    others = [f"{path}/{place}0-notes.done" for place in places]
    fs.write_files(dict.fromkeys(others, b"mine"))
    assert open_cache(capacity_bytes=1).evict() == 2
    assert fs.read_files(others) == [b"mine"] * 5


def test_one_evictor_leads_and_another_takes_over_when_it_is_killed(cache, open_cache, monkeypatch):
    elected = FORK.Event()

    def lead(_):
        leader = open_cache(evict=True)
        wait_until(lambda: leader.usage().evicting, "it leads")
        leader.evict()
        elected.set()
        signal.pause()

    put(cache, prompt(1, 4))
    (first,) = run_all(lead, 1)
    try:
        assert elected.wait(90)
    finally:
        first.kill()
        first.join()
    monkeypatch.setattr(evictor, "LEASE_SECONDS", math.inf)
    second = open_cache(capacity_bytes=1, evict=True)
    assert (second.evict(), second.usage().evicting) == (0, False)
    monkeypatch.setattr(evictor, "LEASE_SECONDS", 0.5)
    wait_until(lambda: not cache.lookup(SPACE, prompt(1, 4)), "the second has evicted")
    assert second.usage().evicting


def test_an_evictor_that_was_replaced_cannot_lower_the_account(cache, open_cache, monkeypatch):
    scandir, rival = Client.scandir, open_cache()

    def stall_after_listing_blocks(fs, directory):
        entries = list(scandir(fs, directory))
        if directory.endswith("/blocks"):
            monkeypatch.undo()
            monkeypatch.setattr(evictor, "LEASE_SECONDS", 0)
            put(rival, prompt(1, 4))
            rival.evict()
        return entries

    monkeypatch.setattr(Client, "scandir", stall_after_listing_blocks)
    cache.evict()
    assert cache.usage().used_bytes == 4 * BLOCK_BYTES


def test_with_its_only_replica_or_meta_away_a_block_is_a_miss_and_nothing_waits(
    tmp_path, caplog, monkeypatch
):
    space = replace(SPACE, block_bytes=2 << 20)
    # A call that waited for this client's timeout would run into the test's own limit.
    with (
        LocalCluster(tmp_path / "cluster", "--storage", 2, "--replicas", 2) as cluster,
        cluster.connect(timeout=3600) as fs,
    ):
        patient = KVCache(fs, "/kv", capacity_bytes=1 << 30, replicas=1, timeout=60, evict=False)
        assert put(patient, prompt(1, 8), space) == 8
        assert fs.layout(block_path("/kv", prompt(1, 8), 0, space)).replicas == 1
        cache = KVCache(fs, "/kv", timeout=0.5, evict=False)
        disk = cluster.services("storage")[0]["pid"]
        os.kill(disk, signal.SIGSTOP)
        try:
            assert get(cache, prompt(1, 8), space) < 8
            assert cache.lookup(space, prompt(1, 8)) < 32
            monkeypatch.setattr(writing, "PAUSE_SECONDS", 0)
            assert put(cache, prompt(2, 8), space) < 8
            claims = fs.listdir("/kv/kvcache/claims")
            assert put(cache, prompt(4, 8), space) == 0
            assert fs.listdir("/kv/kvcache/claims") == claims, "hanging writes pile up"
            assert "the KV cache in '/kv' could not" in caplog.text
            assert get(patient, prompt(2, 8), space) == 0
        finally:
            os.kill(disk, signal.SIGCONT)
        assert get(patient, prompt(1, 8), space) == 8

        cache, meta = (
            KVCache(fs, "/kv", timeout=0.2, evict=False),
            cluster.services("meta")[0]["pid"],
        )
        os.kill(meta, signal.SIGSTOP)
        try:
            assert get(cache, prompt(1, 8), space) == put(cache, prompt(3, 1), space) == 0
        finally:
            os.kill(meta, signal.SIGCONT)
