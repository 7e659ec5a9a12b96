"""The checks, on a cluster whose replicas move under them."""

import asyncio
import shutil
from random import Random

import pytest

from emberfs.admin.cluster import Cluster
from emberfs.proto import methods
from emberfs.proto.manager_pb2 import SYNCING
from tests.admin.damage import Victim, found, run_fsck, run_scrub
from tests.admin.doctoring import examine
from tests.faults.services import Services
from tests.support.cluster import wait_until

CHUNKS = 48


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("moving")
    with Services(directory) as running:
        with running.connect() as fs:
            fs.write_files({f"/{n}": Random(n).randbytes(256 << 10) for n in range(CHUNKS)})
        running.first_chains = {chain.id for chain in running.chains()}
        yield running
    shutil.rmtree(directory)


def add_disk(services):
    services.names.append(new := f"storage-{len(services.of('storage')) + 1}")
    services.start(new)
    services.service(new)


def replace_disk(services, old):
    """Returns once `old` has deleted its chunks."""
    add_disk(services)
    done = services.run("drain", old)
    assert done.returncode == 0, done.stderr
    wait_until(lambda: not services.service(old).used_bytes, f"{old} is empty")


def before_first(monkeypatch, method, action):
    """Every call of `method` waits for `action`, with the table that was read before it."""
    ask, running = Cluster.ask_replica, []

    async def asking(cluster, chain, disk, asked, *arguments):
        if asked is method:
            if not running:
                running.append(asyncio.ensure_future(asyncio.to_thread(action)))
            await running[0]
        return await ask(cluster, chain, disk, asked, *arguments)

    monkeypatch.setattr(Cluster, "ask_replica", asking)


def test_fsck_follows_replicas_that_have_moved_and_finds_only_real_damage(services, monkeypatch):
    with services.connect() as fs:
        victim = Victim(services, fs, "/compared")

    def move_then_damage():
        replace_disk(services, victim.holders[0])
        now = next(iter(services.chains_of(victim.inode).values()))
        victim.lose_entry(next(name for name in now if name not in victim.holders))

    before_first(monkeypatch, methods.LIST_CHUNKS, move_then_damage)
    report = run_fsck(services, repair=True)
    assert found(report) == [("replicas-differ", "/compared", True)]
    assert report.checked["chunks"] > CHUNKS


def test_scrub_reads_the_replicas_that_replace_those_it_meant_to(services, monkeypatch):
    with services.connect() as fs:
        victim = Victim(services, fs, "/scrubbed")

    def move_then_damage():
        replace_disk(services, victim.holders[0])
        now = next(iter(services.chains_of(victim.inode).values()))
        victim.flip_byte(next(name for name in now if name not in victim.holders))

    before_first(monkeypatch, methods.SCRUB, move_then_damage)
    assert found(run_scrub(services)) == [("damaged-chunk", "/scrubbed", True)]


def test_a_replica_that_is_being_filled_is_no_fault_and_new_chains_get_files(services):
    """Last, since its moves never end."""

    def filling():
        return any(r.state == SYNCING for chain in services.chains() for r in chain.replicas)

    def on_a_new_chain():
        fs.write_files({"/new": b""})
        chains = services.chains_of(fs.stat("/new").st_ino)
        fs.remove("/new")
        return chains.keys() - services.first_chains

    services.kill("manager-1")
    services.start("manager-1", flags=["--move-rate=1KiB"])
    services.wait_healthy()
    add_disk(services)
    wait_until(filling, "a move has begun")
    assert found(run_fsck(services)) == found(run_scrub(services)) == []
    assert [line for line in examine(services) if not line.startswith("ok")] == []
    assert filling()
    with services.connect() as fs:
        wait_until(on_a_new_chain, "a new file uses a new chain")
