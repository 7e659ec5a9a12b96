"""When a process polls instead of sleeping, on a clock that the test moves."""

import asyncio
import os

import pytest

from emberfs.errors import SetupError
from emberfs.runtime import polling
from emberfs.runtime.polling import MAX_SKIPPED, VARIABLE, WINDOW_SECONDS, Poller, has_quota


class Rig:
    def __init__(self):
        self.now, self.crowded, self.polls = 0.0, False, 0
        self.poller = Poller(self._look, lambda: self.now)

    def _look(self):
        self.polls += 1
        return self.crowded

    async def awake_after(self, seconds):
        self.now += seconds
        await asyncio.sleep(0)
        before = self.polls
        await asyncio.sleep(0)
        return self.polls > before

    async def request(self, gap_seconds):
        """Whether it polled after the request."""
        self.poller.expect_more()
        polled = await self.awake_after(0)
        await self.awake_after(gap_seconds)
        return polled


async def test_polling_lasts_a_window_beyond_the_latest_request():
    rig = Rig()
    assert not await rig.awake_after(0)
    for _ in range(3):
        rig.poller.expect_more()
        assert await rig.awake_after(0.9 * WINDOW_SECONDS)
    assert not await rig.awake_after(0.2 * WINDOW_SECONDS)


async def test_polling_ends_when_others_want_the_cores():
    rig = Rig()
    assert await rig.request(0)
    rig.crowded = True
    assert not await rig.awake_after(0)


async def test_sparse_requests_are_seldom_polled_for_until_they_come_closely_again():
    rig = Rig()
    sparse = [await rig.request(2 * WINDOW_SECONDS) for _ in range(10 * MAX_SKIPPED)]
    assert 4 <= sum(sparse[5 * MAX_SKIPPED :]) <= 5
    dense = [await rig.request(WINDOW_SECONDS / 2) for _ in range(2 * MAX_SKIPPED)]
    assert all(dense[MAX_SKIPPED:])
    # One pause, as between two commands, is not held against the next request.
    assert await rig.request(2 * WINDOW_SECONDS) and await rig.request(WINDOW_SECONDS / 2)
    await rig.awake_after(1)


async def test_sparse_requests_that_arrive_in_pairs_are_seldom_polled_for():
    rig, polled = Rig(), []
    for _ in range(10 * MAX_SKIPPED):
        rig.poller.expect_more()
        polled.append(await rig.request(2 * WINDOW_SECONDS))
    assert sum(polled[5 * MAX_SKIPPED :]) <= 11


@pytest.mark.parametrize(
    ("setting", "cores", "quota", "polls"),
    [
        ("", 10_000, False, True),
        ("ON", 10_000, False, True),
        (" Off\r\n", 10_000, False, False),
        ("0", 10_000, False, False),
        ("", 1, False, False),
        ("", 10_000, True, False),
    ],
)
async def test_a_process_polls_only_where_a_core_can_be_spare(
    monkeypatch, setting, cores, quota, polls
):
    yields = []
    monkeypatch.setenv(VARIABLE, setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(1))
    monkeypatch.setattr(polling, "has_quota", lambda _: quota)
    monkeypatch.setattr(polling, "WINDOW_SECONDS", 3600)
    with polling.polling() as expect_more:
        expect_more()
        await asyncio.sleep(0)
    assert len(yields) == polls
    await asyncio.sleep(0)
    assert len(yields) == polls


def test_another_setting_is_refused_by_name(monkeypatch):
    monkeypatch.setenv(VARIABLE, "500us")
    with pytest.raises(SetupError, match="EMBERFS_BUSY_POLL is '500us'; set it to on or off"):
        polling.wanted()


@pytest.mark.parametrize(
    ("membership", "file", "limit", "found"),
    [
        ("0::/", "cpu.max", "150000 100000", True),
        ("0::/", "cpu.max", "max 100000", False),
        ("0::/a.slice/b:c.service", "a.slice/cpu.max", "50000 100000", True),
        ("0::/a.slice", "other.slice/cpu.max", "50000 100000", False),
        ("2:cpuset:/\n1:cpu,cpuacct:/docker/1", "cpu/cpu.cfs_quota_us", "50000", True),
        ("\njunk\n0::\n0:://a\rb", "a\rb/cpu.max", "50000 100000", True),
        ("1:cpu:/", "cpu/cpu.cfs_quota_us", "-1", False),
    ],
)
def test_a_quota_is_found_in_either_version_of_cgroups(tmp_path, membership, file, limit, found):
    assert not has_quota(tmp_path)
    for name, text in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": limit}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert has_quota(tmp_path) == found
