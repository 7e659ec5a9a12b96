"""Each kind of damage to an output is found."""

import hashlib

import numpy as np
import pytest

from emberfs.workloads import graysort
from emberfs.workloads.graysort import checking, records


@pytest.fixture
def output(fs, folder, monkeypatch):
    """Sorted records, and a function that validates them as three files."""
    monkeypatch.setattr(checking, "READ_RECORDS", 100)
    monkeypatch.setattr(checking, "TASK_RECORDS", 300)
    rows = np.random.default_rng(3).integers(256, size=(900, 100), dtype=np.uint8)
    rows[:, :10] = 128
    rows[:, 8:10].view(">u2")[:, 0] = np.arange(900) * 64
    expected = graysort.Summary(900, records.checksum(rows[::-1].copy()))

    def validate(rows, names="abc"):
        pieces = np.split(rows.reshape(-1), [30_000, 65_000])
        fs.write_files({f"{folder}/{n}": piece for n, piece in zip(names, pieces, strict=True)})
        graysort.validate(fs, folder, expected, workers=2)

    validate(rows)
    return rows, validate


@pytest.mark.parametrize(
    ("number", "place"),
    [(7, "7 of .*a'"), (100, "100 of .*a'"), (300, "0 of .*b'"), (650, "0 of .*c'")],
    ids=["within a read", "between reads", "between tasks", "between files"],
)
def test_neighbours_swapped(output, number, place):
    rows, validate = output
    rows[[number - 1, number]] = rows[[number, number - 1]]
    with pytest.raises(graysort.ValidationError, match=f"record {place} is out of order"):
        validate(rows)


def test_partitions_swapped(output):
    rows, validate = output
    with pytest.raises(graysort.ValidationError, match="out of order"):
        validate(rows, "bac")


def test_record_lost_or_cut(output):
    rows, validate = output
    with pytest.raises(graysort.ValidationError, match="899 records instead of 900"):
        validate(rows[:-1])
    with pytest.raises(graysort.ValidationError, match="99 bytes into a record"):
        validate(rows.reshape(-1)[:-1])


@pytest.mark.parametrize("damage", ["bit", "twin", "payloads"])
def test_contents_changed_with_order_and_count_kept(output, damage):
    rows, validate = output
    if damage == "bit":
        rows[500, 99] ^= 128
    elif damage == "twin":
        rows[500] = rows[499]
    else:
        rows[[1, 800], 12:] = rows[[800, 1], 12:]
    with pytest.raises(graysort.ValidationError, match="the checksum of"):
        validate(rows)


def test_checksum_is_as_the_docs_define_it():
    rows = np.random.default_rng(4).integers(256, size=(5, 100), dtype=np.uint8)
    stream = hashlib.shake_128(b"emberfs graysort 1").digest(200)
    odd = [int.from_bytes(stream[at : at + 8], "little") | 1 for at in range(0, 200, 8)]
    total = 0
    for words in rows.view("<u4").tolist():
        value = sum(word * each for word, each in zip(words, odd, strict=True)) % 2**64
        for each in odd[:2]:
            value = (value ^ value >> 32) * each % 2**64
        total += value
    assert records.checksum(rows) == total % 2**64
