"""Disks that reach a manager at the same moment, as they do when the power comes back."""

import asyncio

import pytest

from emberfs.errors import RpcError
from emberfs.kv.embedded import EmbeddedStore
from emberfs.manager.service import ManagerService
from emberfs.manager.settings import ManagerSettings
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.manager_pb2 import MANAGER, STORAGE, DiskLease, DiskReport, Service
from emberfs.runtime import Runtime


@pytest.fixture
async def ask(tmp_path):
    store = EmbeddedStore(tmp_path / "manager")
    identity = Service(role=MANAGER, name="manager", address="manager:1")
    settings = ManagerSettings(disks=1000, lease_seconds=60)
    service = ManagerService(Runtime(), store, None, identity, settings)
    running, ask = asyncio.create_task(service.run()), service.handlers().ask
    while not await _leads(ask):
        await asyncio.sleep(0.01)
    yield ask
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    await store.close()


async def _leads(ask):
    try:
        return await ask(methods.GET_STATUS, Empty())
    except RpcError:
        return False


def report(disk, name=None, *, incarnation=1, commits=10, **more):
    service = Service(role=STORAGE, disk=disk, name=name or f"disk{disk}", address=f"host{disk}:1")
    service.MergeFrom(Service(**more))
    return DiskReport(
        service=service, incarnation=incarnation, opening_commits=commits, commits=commits
    )


async def arrive(ask, reports):
    beats = (ask(methods.DISK_HEARTBEAT, each) for each in reports)
    return await asyncio.gather(*beats, return_exceptions=True)


def is_lease(reply):
    return isinstance(reply, DiskLease) and reply.lease_seconds > 0


async def test_many_disks_share_few_versions_of_the_table(ask):
    assert all(map(is_lease, await arrive(ask, map(report, range(1, 301)))))
    status = await ask(methods.GET_STATUS, Empty())
    assert sorted(status.routing.disk_addresses) == list(range(1, 301))
    assert status.routing.version < 10


async def test_of_two_disks_that_arrive_under_one_name_only_one_gets_a_lease(ask):
    replies = await arrive(ask, [report(1), report(2), report(3, "twin"), report(4, "twin")])
    assert [is_lease(reply) for reply in replies] == [True, True, True, False]
    assert "may still hold a lease" in replies[-1].message


async def test_a_disk_with_old_data_does_not_slip_in_with_the_others(ask):
    await arrive(ask, [report(9, commits=50)])
    replies = await arrive(ask, [report(1), report(2), report(9, incarnation=2, commits=20)])
    assert [is_lease(reply) for reply in replies] == [True, True, False]
    assert replies[-1].outdated
