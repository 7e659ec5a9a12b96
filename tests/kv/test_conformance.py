"""What every engine must do."""

import asyncio
import itertools
from contextlib import suppress
from random import Random

import pytest

from emberfs.errors import InvariantError, RpcError
from emberfs.kv import retry
from emberfs.kv.interface import (
    MAX_KEY_BYTES,
    MAX_RANGE_ROWS,
    MAX_TRANSACTION_BYTES,
    MAX_VALUE_BYTES,
    LimitError,
    decode_counter,
    encode_counter,
    prefix_range,
)
from emberfs.kv.limits import LimitedTransaction
from emberfs.kv.optimistic import OptimisticTransaction
from emberfs.proto.common_pb2 import Code


async def change(store, write):
    async def body(kv):
        write(kv)

    await store.transact(body)


async def put(store, *keys, value=b"old"):
    await change(store, lambda kv: [kv.set(key, value) for key in keys])


async def everything(store):
    return dict(await store.transact(lambda kv: kv.range(b"", b"\xff")))


async def attempts(store, read, interfere):
    """How often a transaction runs when another commits between its read and its commit."""
    count = 0

    async def body(kv):
        nonlocal count
        count += 1
        await read(kv)
        if count == 1:
            await change(store, interfere)
        kv.set(b"z", b"")

    await store.transact(body)
    return count


@pytest.mark.parametrize("seed", range(4))
async def test_random_transactions_behave_like_a_sorted_dictionary(store, seed):
    random = Random(seed)
    keys = [bytes([a, *b]) for a in b"abcde" for b in (b"", b"\0", b"m", b"\xff")]
    model = {}

    async def body(kv):
        for _ in range(random.randrange(1, 30)):
            key, end = random.choice(keys), random.choice(keys)
            number, snapshot = random.randrange(-3, 300), random.random() < 0.3
            match random.choice("ssscCamggGrrr"):
                case "s":
                    model[key] = encode_counter(number) if number % 5 else b""
                    kv.set(key, model[key])
                case "c":
                    model.pop(key, None)
                    kv.clear(key)
                case "C":
                    for each in [each for each in model if key <= each < end]:
                        del model[each]
                    kv.clear_range(key, end)
                case "a":
                    model[key] = encode_counter(decode_counter(model.get(key)) + number)
                    kv.add(key, number)
                case "m":
                    model[key] = encode_counter(max(decode_counter(model.get(key)), abs(number)))
                    kv.max(key, abs(number))
                case "g":
                    assert await kv.get(key, snapshot=snapshot) == model.get(key)
                case "G":
                    assert await kv.get_many([key, end]) == [model.get(key), model.get(end)]
                case "r":
                    limit = random.choice([1, 2, 3, 50])
                    rows = sorted(row for row in model.items() if key <= row[0] < end)
                    assert await kv.range(key, end, limit=limit, snapshot=snapshot) == rows[:limit]

    for turn in range(150):
        before = dict(model)
        runs = 0

        async def once(kv, turn=turn):
            nonlocal runs
            runs += 1
            await body(kv)
            # An unrelated commit makes the engine validate the reads, which must then pass.
            await put(store, b"\xffother", value=b"%d" % turn)

        await store.transact(once)
        assert runs == 1, before
        assert await everything(store) == model


@pytest.mark.parametrize(
    ("read", "interfere"),
    [
        (lambda kv: kv.get(b"b"), lambda kv: kv.set(b"b", b"new")),
        (lambda kv: kv.get(b"b"), lambda kv: kv.clear_range(b"a", b"c")),
        (lambda kv: kv.get(b"c"), lambda kv: kv.add(b"c", 1)),
        (lambda kv: kv.get_many([b"a", b"d"]), lambda kv: kv.clear(b"d")),
        (lambda kv: kv.range(b"a", b"x"), lambda kv: kv.set(b"c", b"")),
        (lambda kv: kv.range(b"a", b"x"), lambda kv: kv.set(b"w", b"")),
        (lambda kv: kv.range(b"m", b"x", limit=1), lambda kv: kv.set(b"w", b"")),
        (lambda kv: kv.range(b"a", b"x", limit=2), lambda kv: kv.set(b"d", b"new")),
        (lambda kv: kv.add(b"c", 1) or kv.get(b"c"), lambda kv: kv.add(b"c", 1)),
        (lambda kv: kv.clear(b"b") or kv.range(b"a", b"x", limit=1), lambda kv: kv.clear(b"d")),
    ],
)
async def test_a_transaction_runs_again_if_what_it_read_has_changed(store, read, interfere):
    await put(store, b"b", b"d", b"f")
    assert await attempts(store, read, interfere) == 2


@pytest.mark.parametrize(
    ("read", "interfere"),
    [
        (lambda kv: kv.get(b"b"), lambda kv: kv.set(b"d", b"new")),
        (lambda kv: kv.get(b"b"), lambda kv: kv.set(b"z", b"new")),
        (lambda kv: kv.get(b"b", snapshot=True), lambda kv: kv.clear(b"b")),
        (lambda kv: kv.range(b"a", b"x", snapshot=True), lambda kv: kv.clear(b"b")),
        (lambda kv: kv.range(b"a", b"x", limit=2), lambda kv: kv.set(b"e", b"")),
        (lambda kv: kv.add(b"c", 1) or kv.get(b"b"), lambda kv: kv.add(b"c", 1)),
    ],
)
async def test_unrelated_blind_and_snapshot_work_does_not_conflict(store, read, interfere):
    await put(store, b"b", b"d", b"f")
    assert await attempts(store, read, interfere) == 1


async def test_reads_keep_to_one_snapshot(store):
    await put(store, b"a", b"b")

    async def body(kv):
        first = await kv.get(b"a")
        await put(store, b"a", b"b", value=b"new")
        return first, await kv.get(b"b")

    assert await store.transact(body) == (b"old", b"old")


async def test_concurrent_increments_are_all_counted(store):
    async def increment(kv):
        value = decode_counter(await kv.get(b"read"))
        await asyncio.sleep(0)
        kv.set(b"read", encode_counter(value + 1))
        kv.add(b"blind", 1)

    await asyncio.gather(*(store.transact(increment, timeout_seconds=60) for _ in range(40)))
    assert await everything(store) == {b"read": encode_counter(40), b"blind": encode_counter(40)}


async def test_write_skew_is_prevented(store):
    await put(store, b"a", b"b")

    async def leave(key):
        async def body(kv):
            if len(await kv.range(b"a", b"c")) == 2:
                kv.clear(key)

        await store.transact(body)

    await asyncio.gather(leave(b"a"), leave(b"b"))
    assert len(await everything(store)) == 1


async def test_a_body_that_raises_writes_nothing(store):
    with pytest.raises(ZeroDivisionError):
        await change(store, lambda kv: kv.set(b"a", b"") or 1 / 0)
    assert await everything(store) == {}


async def test_commits_outlast_the_store(open_store):
    store = open_store()
    await put(store, b"a")
    await store.close()
    with pytest.raises(RpcError, match="closed"):
        await everything(store)
    store = open_store()
    assert await everything(store) == {b"a": b"old"}
    await store.close()


async def test_the_largest_key_and_value_fit(store):
    key, value = b"k" * MAX_KEY_BYTES, b"v" * MAX_VALUE_BYTES
    await put(store, key, value=value)
    assert await store.transact(lambda kv: kv.range(key, key + b"\0")) == [(key, value)]
    assert await store.transact(lambda kv: kv.range(key + b"\0", b"z")) == []


@pytest.mark.parametrize(
    "write", [lambda kv, key: kv.set(key, b"v"), lambda kv, key: kv.clear(key)]
)
async def test_the_most_writes_that_the_limit_admits_are_committed(store, write):
    trial, keys = LimitedTransaction(OptimisticTransaction(None)), []
    with suppress(LimitError):
        for number in itertools.count():
            write(trial, key := b"%0500d" % number)
            keys.append(key)
    assert len(keys) * MAX_KEY_BYTES > MAX_TRANSACTION_BYTES / 5

    async def body(kv):
        for key in keys:
            write(kv, key)

    await store.transact(body, timeout_seconds=120)


async def test_a_range_of_many_large_values_comes_whole(store):
    keys, value = [b"%02d" % number for number in range(30)], b"v" * MAX_VALUE_BYTES
    await put(store, *keys, value=value)
    rows = await store.transact(lambda kv: kv.range(b"", b"\xff", limit=29))
    assert rows == [(key, value) for key in keys[:29]]


@pytest.mark.parametrize("stored", [b"", b"\x05", b"\xfe" + b"\xff" * 7, b"\x01" * 9])
async def test_counters_are_unsigned_wrap_around_and_start_from_any_value(store, stored):
    await put(store, b"add", b"max", b"both", value=stored)
    await change(store, lambda kv: kv.add(b"add", 3) or kv.max(b"max", 1 << 63))
    await change(store, lambda kv: [kv.add(b"both", -9), kv.max(b"both", 7), kv.add(b"both", 1)])
    before = decode_counter(stored)
    assert await everything(store) == {
        b"add": encode_counter(before + 3),
        b"max": encode_counter(max(before, 1 << 63)),
        b"both": encode_counter(max((before - 9) % 2**64, 7) + 1),
    }


async def test_cancelled_transactions_leave_the_store_usable(store):
    async def body(kv):
        await kv.get(b"a")
        kv.add(b"b", 1)

    for turns in range(30):
        running = asyncio.create_task(store.transact(body))
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        await put(store, b"a", value=b"%d" % turns)
        assert await store.transact(lambda kv: kv.get(b"a")) == b"%d" % turns


@pytest.mark.parametrize(
    "excess",
    [
        lambda kv: kv.set(b"", b""),
        lambda kv: kv.set(b"k" * (MAX_KEY_BYTES + 1), b""),
        lambda kv: kv.get(b"k" * (MAX_KEY_BYTES + 1)),
        lambda kv: kv.set(b"k", b"v" * (MAX_VALUE_BYTES + 1)),
        lambda kv: kv.range(b"a", b"b", limit=MAX_RANGE_ROWS + 1),
        lambda kv: kv.range(b"a", b"b", limit=0),
        lambda kv: kv.max(b"k", -1),
        lambda kv: [kv.set(b"%d" % n, b"v" * MAX_VALUE_BYTES) for n in range(101)],
    ],
)
async def test_a_transaction_beyond_a_limit_is_refused_whole(store, excess):
    with pytest.raises(LimitError):
        await change(store, lambda kv: kv.set(b"a", b"") or excess(kv))
    assert await everything(store) == {}


async def test_an_attempt_that_grows_too_old_does_not_commit(store, monkeypatch):
    monkeypatch.setattr(retry, "MAX_TRANSACTION_SECONDS", 0.01)

    async def slow(kv):
        kv.set(b"a", b"")
        await asyncio.sleep(0.03)

    with pytest.raises(RpcError, match="took more than"):
        await store.transact(slow, timeout_seconds=0.1)
    monkeypatch.undo()
    assert await everything(store) == {}


async def test_endless_conflicts_end_at_the_timeout(store):
    async def body(kv):
        await kv.get(b"a")
        await change(store, lambda other: other.add(b"a", 1))
        kv.set(b"b", b"")

    with pytest.raises(RpcError) as caught:
        await store.transact(body, timeout_seconds=0.2)
    assert caught.value.code == Code.UNAVAILABLE
    assert b"b" not in await everything(store)


async def test_a_prefix_range_holds_exactly_the_keys_with_the_prefix(store):
    await put(store, b"a\xfe\xff", b"a\xff", b"a\xff\xff", b"b")
    rows = await store.transact(lambda kv: kv.range(*prefix_range(b"a\xff")))
    assert [key for key, _ in rows] == [b"a\xff", b"a\xff\xff"]


async def test_a_glance_is_up_to_date_and_is_new_after_any_commit(store):
    await put(store, b"a", b"b")
    if (first := store.glance()) is None:
        pytest.skip("optional: an engine whose reads must wait offers no glance")
    assert await first.range(b"", b"\xff") == [(b"a", b"old"), (b"b", b"old")]
    first.release()
    assert store.glance() is first
    first.release()

    await put(store, b"a", value=b"new")
    second = store.glance()
    assert second is not first
    assert await second.get_many([b"a", b"c"]) == [b"new", None]
    with pytest.raises(InvariantError):
        second.set(b"c", b"")
    second.release()
