"""Damages a running cluster's files, as a bad disk or a bug would, and runs the checks on it."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from random import Random

import lmdb

from emberfs.admin.fsck import fsck
from emberfs.admin.report import Report
from emberfs.admin.scrub import scrub
from emberfs.chunk import BLOCK_BYTES, KEY
from emberfs.storage.journal import ROUND_BYTES
from emberfs.storage.local_disk import ROUND_KEY
from emberfs.storage.record import VERSION, Record
from emberfs.storage.seals import unseal
from tests.support.cluster import wait_until

FILE_BYTES = 8 * BLOCK_BYTES


def _check(check, services, timeout_seconds=30):
    report = Report()
    services.ask(lambda cluster: check(cluster, report), timeout_seconds)
    return report


def run_fsck(services, *, repair=False, **options):
    return _check(partial(fsck, repair=repair), services, **options)


run_scrub = partial(_check, scrub)


def found(report):
    """Kind, first path and whether it was repaired."""
    return sorted((f.kind, b"".join(f.paths[:1]).decode(), f.repaired) for f in report.findings)


@contextmanager
def editing(path, **options):
    with lmdb.open(str(path), map_size=1 << 30, **options) as store, store.begin(write=True) as txn:
        yield txn


def _journal_is_empty(directory):
    with (directory / "journal").open("rb") as journal:
        written_round = journal.read(ROUND_BYTES)
    with editing(directory / "index", subdir=False) as txn:
        return written_round != unseal(txn.get(ROUND_KEY, b""))[:ROUND_BYTES]


@contextmanager
def metadata_changed(services, changes):
    """By key, a function from the old value to the new one; None stands for no value."""

    def put(txn, key, value):
        return txn.delete(key) if value is None else txn.put(key, value)

    with editing(services.data_dir("meta-1")) as txn:
        before = {key: txn.get(key) for key in changes}
        for key, change in changes.items():
            put(txn, key, change(before[key]))
    try:
        yield
    finally:
        with editing(services.data_dir("meta-1")) as txn:
            for key, value in before.items():
                put(txn, key, value)


class Victim:
    """A file of one chunk."""

    def __init__(self, services, fs, path, size_bytes=FILE_BYTES):
        self.path, self.data = path, Random(path).randbytes(size_bytes)
        fs.write_files({path: self.data})
        self.inode = fs.stat(path).st_ino
        self._services = services
        chain, holders = next(iter(services.chains_of(self.inode).items()))
        self.key = KEY.pack(chain, self.inode, 0)
        self.holders = holders
        """From head to tail."""

    def read(self):
        """By a new client, since each keeps to one replica of a chunk."""
        with self._services.connect() as fs:
            return bytes(fs.read_files([self.path])[0])

    def index(self, holder):
        directory = self._services.data_dir(holder)
        wait_until(lambda: _journal_is_empty(directory), "the index has all of the journal")
        return editing(directory / "index", subdir=False)

    def record(self, holder):
        with self.index(holder) as txn:
            return Record.decode(self.key, txn.get(self.key))

    def is_intact(self, holder):
        stored = b""
        with self._data_file(holder) as file:
            for extent in self.record(holder).extents:
                size, at = extent.blocks * BLOCK_BYTES, extent.place * BLOCK_BYTES
                stored += os.pread(file.fileno(), size, at)
        return stored == self.data

    def flip_byte(self, holder, block=0):
        (extent,) = self.record(holder).within([(block, 1)])
        with self._data_file(holder) as file:
            at = extent.place * BLOCK_BYTES + 77
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
            os.fsync(file.fileno())

    def damage_entry(self, holder):
        with self.index(holder) as txn:
            entry = bytearray(txn.get(self.key))
            entry[len(entry) // 2] ^= 1
            txn.put(self.key, bytes(entry))

    def lose_entry(self, holder):
        with self.index(holder) as txn:
            assert txn.delete(self.key)

    def diverge(self, holder, counter=1):
        """Leaves a well-formed entry of another version, which lacks the last block."""
        record = self.record(holder)
        extents = record.within([(0, FILE_BYTES // BLOCK_BYTES - 1)])
        other = replace(record, version=VERSION.pack(1, counter), extents=extents)
        with self.index(holder) as txn:
            txn.put(self.key, other.encode(self.key))

    def _data_file(self, holder):
        return (self._services.data_dir(holder) / "data-0").open("r+b", buffering=0)
