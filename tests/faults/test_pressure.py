"""Full disks and too many writers, under default settings."""

import asyncio
import errno
import itertools
import shutil
from pathlib import Path
from random import Random

import pytest

from emberfs import aio
from tests.admin.damage import found, run_fsck
from tests.faults.services import Services
from tests.support.cluster import wait_until

MIB = 1 << 20
CAPACITY_BYTES = 160 * MIB


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pressure")
    with Services(directory, capacity=CAPACITY_BYTES) as running:
        yield running
    shutil.rmtree(directory)


def peak_bytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))


def test_overload_slows_writers_down_without_errors_or_failover(services):
    data = Random(0).randbytes(4 * MIB)
    chains = services.chains()

    async def write(number):
        # A client each, so that no client's own budget holds them back.
        async with (
            await aio.connect(services.url, token=services.token) as fs,
            await fs.open(f"/overload/{number % 8}", "r+b") as file,
        ):
            await file.pwrite(data, 0)

    async def write_at_once():
        await asyncio.gather(*map(write, range(128)))

    with services.connect() as fs:
        fs.mkdir("/overload")
        fs.write_files({f"/overload/{number}": b"" for number in range(8)})
        asyncio.run(write_at_once())
        assert fs.read_files([f"/overload/{number}" for number in range(8)]) == [data] * 8
    assert services.chains() == chains
    # Far below the 512 MiB that are offered, with the process's own size and its buffer pool.
    assert max(peak_bytes(services.processes[name]) for name in services.of("storage")) < 288 * MIB


def test_full_disks_refuse_writes_until_files_are_deleted(services):
    data = Random(0).randbytes(8 * MIB)
    chains = services.chains()
    # A write that was retried, rather than refused at once, would end as ETIMEDOUT.
    with services.connect() as fs:
        fs.mkdir("/full")
        with pytest.raises(OSError) as refusal:
            for number in itertools.count():
                fs.write_files({f"/full/{number}": data})
        assert refusal.value.errno == errno.ENOSPC
        assert services.service("storage-1").used_bytes > 0.5 * CAPACITY_BYTES

        file = fs.open("/full/late", "wb")
        with pytest.raises(OSError) as refusal:
            file.write(data + data)
            file.fsync()
        assert refusal.value.errno == errno.ENOSPC
        file.close()

        fs.truncate("/full/1", 5000)
        for each in range(2, number):
            fs.remove(f"/full/{each}")
        wait_until(lambda: fs.statvfs("/").f_bavail * fs.statvfs("/").f_frsize > 64 * MIB, "space")
        fs.write_files({"/full/again": data * 4})
        names = ["/full/0", "/full/1", "/full/again"]
        assert fs.read_files(names) == [data, data[:5000], data * 4]
    assert services.chains() == chains
    assert found(run_fsck(services)) == []
