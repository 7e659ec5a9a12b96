"""fsck, scrub and recover on real damage. Each test leaves the cluster in order."""

import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from emberfs.admin.cluster import Cluster
from emberfs.chains import reads
from emberfs.chunk import BLOCK_BYTES, KEY
from emberfs.kv.interface import decode_counter
from emberfs.meta import keys
from emberfs.net.client import FrameChannels, _Connection
from emberfs.proto import methods
from emberfs.proto.meta_records_pb2 import InodeRecord
from emberfs.storage.record import Record
from tests.admin.damage import Victim, editing, found, metadata_changed, run_fsck, run_scrub
from tests.cli.shell import one_line
from tests.support.cluster import wait_until

HEAD, MIDDLE, TAIL = range(3)


def all_intact(victim):
    return all(map(victim.is_intact, victim.holders))


def write_off(fs, victim):
    """What a user does with a file that is beyond repair. Unlike a removal, it frees at once."""
    fs.open(victim.path, "wb").close()


# Damaged data


@pytest.mark.parametrize("position", [HEAD, MIDDLE, TAIL])
@pytest.mark.parametrize("harm", [Victim.flip_byte, Victim.damage_entry])
def test_scrub_repairs_a_damaged_replica(services, victim, harm, position):
    harm(victim, victim.holders[position])
    assert found(run_scrub(services)) == [("damaged-chunk", victim.path, True)]
    assert all_intact(victim)


def test_replicas_that_are_bad_in_different_blocks_mend_each_other(services, victim):
    for block, holder in enumerate(victim.holders):
        victim.flip_byte(holder, block)
    assert victim.read() == victim.data
    assert not run_scrub(services).remaining
    assert all_intact(victim)


@pytest.mark.parametrize("harm", [Victim.flip_byte, Victim.damage_entry])
def test_a_read_bypasses_a_bad_replica_and_has_it_repaired(victim, harm):
    bad = [victim.holders[HEAD], victim.holders[TAIL]]
    for holder in bad:
        harm(victim, holder)

    def is_repaired():
        assert victim.read() == victim.data
        return all_intact(victim)

    wait_until(is_repaired, "reads have had the replicas repaired")


def test_a_bad_block_that_was_sent_unchecked_is_repaired_too(services, fs):
    victim = Victim(services, fs, "/large-victim", 64 * BLOCK_BYTES)
    for position in HEAD, MIDDLE:  # A retry would begin at the tail.
        victim.flip_byte(victim.holders[position], block=30)

    def is_repaired():
        assert victim.read() == victim.data
        return all_intact(victim)

    wait_until(is_repaired, "reads have had the replicas repaired")


def test_blocks_that_change_in_the_socket_are_asked_for_again(services, fs, monkeypatch):
    """As when they are reused for another file before the reader has received them."""
    victim = Victim(services, fs, "/lent-victim", 64 * BLOCK_BYTES)
    call, get_buffer = FrameChannels.call, _Connection.get_buffer
    asked, flips = [], []

    def flip():
        flips.append([victim.flip_byte(holder, block=3) for holder in victim.holders])

    def note_and_call(self, address, method, request, **options):
        if method is methods.READ:
            asked.append((address, request.unchecked))
            if len(flips) == 1:
                flip()
        return call(self, address, method, request, **options)

    def flip_and_receive(self, size):
        if asked and self.address == asked[0][0] and self._decoder.trusted and not flips:
            flip()
        return get_buffer(self, size)

    monkeypatch.setattr(reads, "ATTEMPT_SECONDS", 60)
    monkeypatch.setattr(FrameChannels, "call", note_and_call)
    monkeypatch.setattr(_Connection, "get_buffer", flip_and_receive)
    assert victim.read() == victim.data
    assert asked == [(asked[0][0], True), (asked[0][0], False)]


def test_a_partial_write_does_not_seal_in_a_flipped_byte(fs, victim):
    victim.flip_byte(victim.holders[HEAD])
    with fs.open(victim.path, "r+b") as file:
        file.write(b"new")
    victim.data = b"new" + victim.data[3:]
    assert all_intact(victim)


def test_a_block_that_is_bad_everywhere_is_an_error(services, fs, victim):
    for holder in victim.holders:
        victim.flip_byte(holder, block=1)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(victim.read)
        done = services.run("scrub", "--json")
        assert reading.exception().errno == errno.EIO
    with fs.open(victim.path, "rb") as file:
        assert file.read_ranges([0], [BLOCK_BYTES])[0] == victim.data[:BLOCK_BYTES]
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["remaining"]) == (1, False, 3)
    assert [finding["paths"] for finding in report["findings"]] == [[victim.path]] * 3
    assert "replace the files" in one_line(done.stderr)
    write_off(fs, victim)
    assert services.run("scrub").returncode == 0


def test_an_entry_that_is_bad_everywhere_is_an_error(services, fs, victim):
    for holder in victim.holders:
        victim.damage_entry(holder)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(victim.read)
        assert found(run_fsck(services, repair=True)) == [("damaged-chunk", victim.path, False)] * 3
        assert reading.exception().errno == errno.EIO
    write_off(fs, victim)


def test_a_replica_that_lost_an_entry_does_not_outvote_damaged_ones(services, fs, victim):
    head, middle, tail = victim.holders
    victim.damage_entry(head)
    victim.damage_entry(middle)
    victim.lose_entry(tail)
    with pytest.raises(OSError, match="no serving replica has an intact copy"):
        victim.read()
    write_off(fs, victim)


def test_a_deleted_data_file_stops_its_service_and_is_refilled_at_the_next_start(services, victim):
    holder = victim.holders[TAIL]
    (services.data_dir(holder) / "data-0").unlink()
    assert services.processes[holder].wait(90) == 1
    services.kill(holder)
    services.start(holder)
    services.wait_healthy()
    wait_until(lambda: victim.is_intact(holder), "it has been repaired")


def test_the_background_scrub_repairs_what_nobody_reads(services, victim):
    holder = victim.holders[MIDDLE]
    services.kill(holder)
    services.start(holder, alteration="early-scrub")
    services.wait_healthy()
    victim.flip_byte(holder)
    wait_until(lambda: victim.is_intact(holder), "the scrub has repaired it")
    wait_until(lambda: services.service(holder).repaired_chunks == 1, "status shows the repair")
    services.kill(holder)
    services.start(holder)
    services.wait_healthy()


# Replicas that disagree


@pytest.mark.parametrize("position", [HEAD, MIDDLE, TAIL])
@pytest.mark.parametrize("harm", [Victim.lose_entry, Victim.diverge, Victim.damage_entry])
def test_fsck_finds_and_restores_a_replica_that_differs(services, victim, harm, position):
    holder = victim.holders[position]
    harm(victim, holder)
    kind = "damaged-chunk" if harm is Victim.damage_entry else "replicas-differ"
    report = run_fsck(services)
    assert found(report) == [(kind, victim.path, False)]
    assert holder in report.findings[0].message and not victim.is_intact(holder)
    assert found(run_fsck(services, repair=True)) == [(kind, victim.path, True)]
    assert all_intact(victim)


@pytest.mark.parametrize("position", [HEAD, MIDDLE, TAIL])
def test_a_lost_entry_does_not_read_as_zeros(services, victim, position):
    victim.lose_entry(victim.holders[position])
    for _ in range(12):
        assert victim.read() == victim.data
    assert not run_scrub(services).remaining
    assert all_intact(victim)


def test_a_repair_never_deletes_the_only_copy(services, victim):
    victim.lose_entry(victim.holders[HEAD])
    victim.lose_entry(victim.holders[TAIL])
    assert found(run_fsck(services, repair=True)) == [("replicas-differ", victim.path, True)] * 2
    assert all_intact(victim)


def test_without_a_majority_nothing_is_overwritten(services, victim):
    head, middle, tail = victim.holders
    originals = {holder: victim.record(holder) for holder in (head, tail)}
    victim.diverge(head, 1)
    victim.diverge(tail, 2)
    assert found(run_fsck(services, repair=True)) == [("replicas-differ", victim.path, False)]
    assert victim.is_intact(middle)
    for holder, record in originals.items():
        with victim.index(holder) as txn:
            txn.put(victim.key, record.encode(victim.key))


def test_an_entry_whose_key_has_rotted_is_restored_and_the_stray_dropped(services, victim):
    holder = victim.holders[MIDDLE]
    chain, content, index = KEY.unpack(victim.key)
    with victim.index(holder) as txn:
        txn.put(KEY.pack(chain, content | 1 << 50, index), txn.pop(victim.key))
    assert run_fsck(services).remaining
    report = run_fsck(services, repair=True)
    assert not report.remaining, found(report)
    assert all_intact(victim)


# The namespace


def forget(victim):
    name = victim.path[1:].encode()
    return dict.fromkeys([keys.entry(keys.ROOT, name), keys.inode(victim.inode)], lambda _: None)


def edited(**fields):
    def edit(value):
        record = InodeRecord.FromString(value)
        for name, new in fields.items():
            setattr(record.inode, name, new)
        return record.SerializeToString()

    return edit


def test_orphaned_chunks_are_freed_only_on_request(services, victim):
    with editing(services.data_dir("meta-1")) as txn:
        assert all(map(txn.delete, forget(victim)))
    done = services.run("fsck")
    assert done.returncode == 1 and f"orphaned-chunks: inode {victim.inode}:" in done.stdout
    assert "fsck --repair" in one_line(done.stderr)
    assert all_intact(victim)
    done = services.run("fsck", "--repair")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("1 repaired, all is well.\n")
    assert [victim.record(holder) for holder in victim.holders] == [Record()] * 3


def test_a_dangling_entry_is_reported_and_its_chunks_are_kept(services, victim):
    with metadata_changed(services, {keys.inode(victim.inode): lambda _: None}):
        assert found(run_fsck(services, repair=True)) == [
            ("dangling-entry", victim.path, False),
            ("orphaned-chunks", victim.path, False),
        ]
    assert victim.read() == victim.data


def test_metadata_that_is_older_than_the_disks_frees_nothing(services, fs, victim):
    rewound = {keys.NEXT_INODE: lambda _: victim.inode.to_bytes(8, "little")}
    with metadata_changed(services, forget(victim) | rewound):
        kinds = {kind for kind, _, _ in found(run_fsck(services, repair=True))}
    assert kinds == {"stale-metadata", "orphaned-chunks"}
    assert victim.read() == victim.data


def test_each_flaw_of_the_namespace_is_named(services, fs, victim):
    fs.makedirs("/tree/branch")
    tree, branch = fs.stat("/tree").st_ino, fs.stat("/tree/branch").st_ino
    entry = keys.entry(keys.ROOT, victim.path[1:].encode())

    def one_more(value):
        return (decode_counter(value) + 1).to_bytes(8, "little")

    for key, change, kind, path in [
        (keys.inode(victim.inode), edited(links=2), "link-count", victim.path),
        (keys.inode(victim.inode), lambda value: value[:-3], "damaged-inode", victim.path),
        (entry, lambda _: None, "unreachable-inode", ""),
        (entry, lambda value: value[:-1] + b"\x0a", "damaged-entry", victim.path),
        (keys.subdirectory_count(tree), one_more, "link-count", "/tree"),
        (keys.inode(branch), edited(parent=keys.ROOT), "wrong-parent", "/tree/branch"),
        (keys.xattr(tree, b"user.stray"), lambda _: b"value", "bad-index", "/tree"),
        (keys.subdirectory(tree, b"branch"), lambda _: None, "bad-index", "/tree/branch"),
    ]:
        with metadata_changed(services, {key: change}):
            assert found(run_fsck(services)) == [(kind, path, False)]


def test_a_name_stays_text_in_the_report(services, fs):
    victim = Victim(services, fs, "/two\nlines\x1b[2J")
    with metadata_changed(services, {keys.inode(victim.inode): edited(links=2)}):
        done = services.run("fsck")
    finding, _ = done.stdout.splitlines()
    assert done.returncode == 1 and finding.startswith("link-count: ") and finding.isprintable()


# Changes under way


def test_links_made_between_two_looks_are_no_finding(services, fs, victim, monkeypatch):
    spare_names = [f"{victim.path}-{number}" for number in range(12)]
    scan = Cluster.scan

    async def scan_then_link(*arguments, **options):
        async for page in scan(*arguments, **options):
            yield page
        if spare_names:
            fs.link(victim.path, spare_names.pop())

    monkeypatch.setattr(Cluster, "scan", scan_then_link)
    assert found(run_fsck(services)) == []
    assert not spare_names


def test_writes_between_two_looks_are_no_finding(services, fs, victim, monkeypatch):
    ask_replica = Cluster.ask_replica

    async def write_then_ask(cluster, chain, *arguments):
        if chain == KEY.unpack(victim.key)[0]:
            with fs.open(victim.path, "r+b") as file:
                file.write(b"again")
        return await ask_replica(cluster, chain, *arguments)

    monkeypatch.setattr(Cluster, "ask_replica", write_then_ask)
    assert found(run_fsck(services)) == []


def test_nothing_is_found_while_clients_work(services, fs):
    # More than a page of names, so that a rename can carry one past the scan.
    fs.makedirs("/busy/still")
    fs.write_files({f"/busy/still/{number}": b"" for number in range(600)})
    fs.makedirs("/busy/zone")
    stop = threading.Event()

    def work(number):
        random, laps = Random(number), 0
        here, there = f"/busy/{number}", f"/busy/zone/{number}"
        fs.makedirs(here)
        while not stop.is_set():
            fs.makedirs(f"{here}/made/deep")
            fs.write_files({f"{here}/made/{name}": random.randbytes(5000) for name in "abc"})
            fs.setxattr(f"{here}/made/b", "user.lap", b"%d" % laps)
            fs.link(f"{here}/made/a", f"{here}/made/deep/a")
            fs.rename(here, there)
            here, there = there, here
            with fs.open(f"{here}/kept", "r+b" if laps else "wb") as file:
                for _ in range(3):
                    file.seek(random.randrange(3 << 20))
                    file.write(random.randbytes(5000))
                    file.fsync()
                file.truncate(random.randrange(3 << 20))
            fs.rmtree(f"{here}/made")
            laps += 1
        return laps

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, number) for number in range(3)]
        try:
            for _ in range(3):
                assert found(run_fsck(services, repair=True)) == []
            assert found(run_scrub(services)) == []
        finally:
            stop.set()
        assert all(worker.result() for worker in workers)


# Lost stores and disks


def test_a_meta_server_with_a_store_of_its_own_is_refused(services, victim, tmp_path):
    done = services.run("serve", "meta", "--name", "meta-1", "--data-dir", tmp_path)
    assert done.returncode == 1 and "in another metadata store" in done.stderr.splitlines()[-1]
    assert victim.read() == victim.data


def test_metadata_whose_cluster_is_gone_is_refused(services):
    """Its files would read as zeros from the new cluster's disks."""
    with metadata_changed(services, {keys.CLUSTER: lambda own: own[::-1] + b"!"}):
        done = services.run("serve", "meta", "--data-dir", services.data_dir("meta-1"))
    assert done.returncode == 1 and "belongs to another cluster" in done.stderr.splitlines()[-1]


def test_chains_whose_disks_are_all_lost_restart_only_when_the_loss_is_accepted(services, victim):
    assert "nothing to recover" in services.run("recover", "--accept-loss").stdout
    disks = services.of("storage")
    services.kill(*disks)
    for name in disks:
        services.empty(name)
    services.start(*disks)
    report = run_fsck(services, timeout_seconds=0.5)
    assert report.remaining and {finding.kind for finding in report.findings} == {"unchecked"}

    def new_disks_are_up():
        pids = {service.pid for service in services.status().services if service.state == "up"}
        return pids >= {services.processes[name].pid for name in disks}

    wait_until(new_disks_are_up, "the empty disks have joined")
    with services.connect(timeout=0.5) as impatient, pytest.raises(TimeoutError):
        impatient.read_files([victim.path])
    done = services.run("recover")
    assert done.returncode == 1 and "--accept-loss" in one_line(done.stderr)
    done = services.run("recover", "--accept-loss")
    assert done.returncode == 0 and "Restarted 24 chains" in done.stdout
    services.wait_healthy()
