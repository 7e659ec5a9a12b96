"""Keys, puts and gets."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import emberfs
from emberfs import aio
from emberfs.errors import SetupError
from emberfs.workloads.kvcache import KVCache
from tests.workloads.kvcache.prompts import SPACE, block_path, data_of, get, prompt, put

MANUAL = Path(__file__).parents[3] / "docs/kvcache.md"


def test_keys_are_frozen_and_are_what_the_manual_says():
    fields = [b"model", b"bfloat16", b"LKHTD", b"", b"4", b"4096", b"0"]
    encoded = b"".join(len(field).to_bytes(8, "little") + field for field in fields)
    chain = [sha256(b"\0emberfs kvcache 1" + encoded).digest()]
    for block in (range(4), range(4, 8)):
        tokens = b"".join(token.to_bytes(8, "little") for token in block)
        chain.append(sha256(b"\1" + chain[-1] + tokens).digest())
    assert SPACE.keys(range(9)) == SPACE.keys(np.arange(8, dtype=">u2")) == chain[1:]
    assert [key.hex() for key in chain[1:]] == re.findall(r"\b[0-9a-f]{64}\b", MANUAL.read_text())


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"model": "other"},
        {"rank": 1},
        {"layout": "LKTHD"},
        {"salt": "tenant"},
        {"model": "modelb", "dtype": "float16"},
        {"block_tokens": 8},
    ],
    ids=str,
)
def test_blocks_cached_as_bfloat16_are_a_miss_in_any_other_namespace(cache, change):
    tokens, other = prompt(1, 4), replace(SPACE, **change)
    assert put(cache, tokens) == 4
    assert cache.lookup(other, tokens) == get(cache, tokens, other) == 0
    assert get(cache, tokens) == 4


def test_the_longest_prefix_is_found_and_equal_blocks_after_a_difference_are_not(cache):
    tokens = prompt(1, 300)
    assert put(cache, tokens) == 300
    assert cache.lookup(SPACE, [*tokens, 7, 7, 7, 7, 7]) == 1200
    assert get(cache, tokens) == 300
    assert get(cache, [*tokens[:9], 0, *tokens[10:]]) == 2
    assert get(cache, tokens[:3]) == get(cache, []) == put(cache, []) == 0


def test_blocks_go_from_and_into_separate_buffers_from_any_start(cache):
    tokens = prompt(1, 5)
    blocks = np.frombuffer(data_of(tokens), np.float16).reshape(5, -1)
    assert cache.put(SPACE, tokens[:8], blocks[:2]) == 8
    assert cache.put(SPACE, tokens, list(blocks[2:]), start=8) == 20
    pool = np.zeros((4, 2048), np.float16)
    assert cache.get(SPACE, tokens, [pool[3], pool[0]], start=4) == 12
    assert pool[[3, 0]].tobytes() == blocks[1:3].tobytes()
    assert not pool[1:3].any()


def test_a_put_fills_gaps_and_leaves_the_other_blocks_alone(fs, path, cache):
    tokens = prompt(1, 4)
    put(cache, tokens)
    last = fs.stat(block_path(path, tokens, 3)).st_ino
    fs.remove(block_path(path, tokens, 1))
    fs.truncate(block_path(path, tokens, 2), 100)
    assert get(cache, tokens) == 1
    assert put(cache, tokens) == get(cache, tokens) == 4
    assert fs.stat(block_path(path, tokens, 3)).st_ino == last


def test_a_block_evicted_between_the_look_up_and_the_read_is_a_miss(path, cache, monkeypatch):
    tokens, read = prompt(1, 4), aio.Client.readinto_ranges
    put(cache, tokens)

    async def evict_first(client, *arguments):
        monkeypatch.undo()
        await client.remove(block_path(path, tokens, 2))
        return await read(client, *arguments)

    monkeypatch.setattr(aio.Client, "readinto_ranges", evict_first)
    assert get(cache, tokens) == 2


def test_a_lost_chunk_is_a_miss_but_zeros_that_were_put_are_a_hit(fs, path, cache):
    space, tokens = replace(SPACE, block_bytes=3 << 19), prompt(1, 2)
    put(cache, tokens, space)
    with fs.open(block_path(path, tokens, 1, space), "r+b") as file:
        file.punch(1 << 20, 1 << 19)
    assert get(cache, tokens, space) == 1
    assert put(cache, tokens, space) == get(cache, tokens, space) == 2

    out = bytearray(b"x" * space.block_bytes)
    cache.put(space, prompt(2, 1), bytes(space.block_bytes))
    assert cache.get(space, prompt(2, 1), out) == 4
    assert out == bytes(space.block_bytes)


def test_a_fresh_hit_commits_nothing(fs, path, cache):
    tokens = prompt(1, 1)
    put(cache, tokens)
    fs.utime(block := block_path(path, tokens, 0), (2**33, 2**33))
    assert get(cache, tokens) == 1
    assert fs.stat(block).st_mtime == 2**33


def test_a_pickled_cache_works_and_shows_in_a_trace(cache, tmp_path):
    put(cache, prompt(1, 2))
    with pickle.loads(pickle.dumps(cache)) as copy, emberfs.trace(tmp_path / "trace.json"):
        assert get(copy, prompt(1, 2)) == 2
    assert "emberfs.get" in (tmp_path / "trace.json").read_text()


def test_users_share_a_cache_only_as_its_permissions_say(cluster, fs, path, open_cache):
    def user(name, uid, *flags):
        token = cluster.run("token", "create", f"kv-{name}", "--uid", uid, *flags).stdout.strip()
        return emberfs.connect(cluster.url, token=token)

    with (
        user("ada", 2001, "--groups", 3000) as ada,
        user("ben", 2002, "--groups", 3000) as ben,
        user("eve", 2003) as eve,
    ):
        put(open_cache(ada, capacity_bytes=1 << 20, permissions=0o664, group=3000), prompt(1, 2))
        assert put(open_cache(ben), prompt(1, 3)) == get(open_cache(eve), prompt(1, 3)) == 3
        with pytest.raises(PermissionError):
            put(open_cache(eve), prompt(2, 1))
        assert open_cache(ben, capacity_bytes=1).evict() == 3

        KVCache(ada, f"{path}/own", capacity_bytes=1 << 20, evict=False)
        with pytest.raises(PermissionError):
            KVCache(ben, f"{path}/own")


def test_a_later_format_and_a_directory_that_is_no_cache_are_refused(fs, path, open_cache):
    with pytest.raises(SetupError, match="give capacity_bytes"):
        open_cache()
    fs.makedirs(f"{path}/kvcache")
    with pytest.raises(SetupError, match="is not a KV cache"):
        open_cache(capacity_bytes=1 << 20)
    fs.setxattr(f"{path}/kvcache", "user.emberfs.kvcache", json.dumps({"version": 2}).encode())
    with pytest.raises(SetupError, match=r"format 2.*upgrade"):
        open_cache()


def test_bad_input_is_refused_and_changes_nothing(fs, path, cache, open_cache):
    tokens = prompt(1, 2)
    large = replace(SPACE, block_bytes=1 << 27)
    for message, call in {
        "2 whole blocks, but the data holds 1": lambda: cache.put(SPACE, tokens, bytes(4096)),
        "whole number of blocks": lambda: cache.put(SPACE, tokens, bytes(5000)),
        "one block in each": lambda: cache.put(SPACE, tokens, [bytes(8192)]),
        "over a tenth": lambda: cache.put(large, tokens[:4], bytes(1 << 27)),
        "read-only": lambda: cache.get(SPACE, tokens, bytes(8192)),
        "gaps": lambda: cache.get(SPACE, tokens, np.empty(16384, np.uint8)[::2]),
        "multiple of 4": lambda: cache.get(SPACE, tokens, bytearray(8192), start=3),
        "flat sequence": lambda: cache.lookup(SPACE, [tokens]),
        "of integers": lambda: cache.lookup(SPACE, [0.5]),
        "negative": lambda: cache.lookup(SPACE, [1, -100]),
        "model is empty": lambda: replace(SPACE, model=""),
        "give a str": lambda: replace(SPACE, dtype=np.float16),
        "block_tokens is 0": lambda: replace(SPACE, block_tokens=0),
        "positive int": lambda: open_cache(capacity_bytes="1GiB"),
        "ttl_seconds is 0": lambda: open_cache(ttl_seconds=0),
        "9 replicas": lambda: open_cache(replicas=9, capacity_bytes=5),
    }.items():
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            call()
    assert (cache.usage().capacity_bytes, cache.usage().used_bytes) == (1 << 30, 0)
    with pytest.raises(OSError, match="9 replicas"):
        KVCache(fs, f"{path}/new", capacity_bytes=1 << 20, replicas=9)
    assert fs.listdir(f"{path}/new") == []
    cache.close()
    with pytest.raises(ValueError, match="closed"):
        cache.lookup(SPACE, tokens)


def test_the_manuals_first_example_runs_without_torch(cluster):
    code = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    code += "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=cluster.env, check=True)


def test_the_benchmark_reads_while_blocks_are_evicted(cluster, tmp_path):
    flags = ["bench", "--only", "kvcache", "--size", "256KiB", "--seconds", 0.05, "--files", 20]
    results = {r["name"]: r for r in json.loads(cluster.run(*flags, "--json").stdout)["results"]}
    reads = ["kv_sequential_first", "kv_sequential", "kv_get_first", "kv_get"]
    assert list(results) == ["kv_put", *reads, "kv_removals"]
    assert all(result["rate"] > 0 for result in results.values())
    assert re.search(r"evicted [1-9]", results["kv_get"]["method"])
    assert "leave out --dir" in cluster.run(*flags, "--dir", tmp_path, check=False).stderr
