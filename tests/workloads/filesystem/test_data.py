"""Reading, writing and transactions."""

import gzip
import itertools
import pickle
import re
from pathlib import Path

import fsspec
import pytest

import emberfs

BOUNDS = [None, 0, 3, 10, 99, -4, -99, 1 << 70]


def all_names(ember, folder):
    return ember._client.listdir(folder)


def test_ranges_are_slices(ember, folder):
    ember.pipe(path := f"{folder}/a", data := b"0123456789")
    pairs = list(itertools.product(BOUNDS, BOUNDS))
    expected = [data[start:end] for start, end in pairs]
    assert ember.cat_ranges([path] * len(pairs), *zip(*pairs, strict=True)) == expected
    assert [ember.cat_file(path, start, end) for start, end in pairs] == expected


def test_missing_file_spoils_only_its_own_place(ember, folder):
    a, absent, b = paths = [f"{folder}/{name}" for name in ("a", "absent", "b")]
    ember.pipe({a: b"aaa", b: b"bbb"})
    first, missing, last = ember.cat_ranges(paths, 1, 2)
    assert (first, missing.filename, last) == (b"a", absent, b"b")
    assert ember.cat(paths, on_error="omit") == {a: b"aaa", b: b"bbb"}
    assert isinstance(ember.cat(paths, on_error="return")[absent], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        ember.cat(paths)


def test_many_files_take_one_batch(ember, folder, monkeypatch):
    calls = []
    for name in ("open", "read_files", "read_ranges", "write_files"):
        real = getattr(emberfs.Client, name)
        monkeypatch.setattr(
            emberfs.Client, name, lambda *a, real=real, name=name: calls.append(name) or real(*a)
        )
    files = {f"{folder}/{n % 3}/{n}": b"%03d" % n for n in range(200)}
    ember.pipe(files)
    assert ember.cat(list(files)) == files
    assert ember.cat_ranges(list(files), 1, 3) == [data[1:] for data in files.values()]
    assert calls == ["write_files", "read_files", "read_ranges"]


def test_mapper(ember, folder):
    store = fsspec.get_mapper(f"ember://{folder}")
    store.setitems({"0/0": b"a", "0/1": b"b"})
    del store["0/0"]
    assert dict(store) == store.getitems(["0/0", "0/1"], on_error="omit") == {"0/1": b"b"}


def test_append_update_and_exclusive_create(ember, folder):
    path = f"{folder}/new/log"
    for mode, text in (("x", "é1\n"), ("a", "2\n")):
        with ember.open(path, mode) as file:
            file.write(text)
    with ember.open(path, "r+b") as file:
        file.write(b"ab")
    with pytest.raises(FileExistsError):
        ember.open(path, "x")
    with pytest.raises(LookupError):
        ember.open(path, "w", encoding="no such")
    with pytest.raises(TypeError):
        ember.pipe(path, "not bytes")
    ember.cp_file(path, path)
    assert ember.cat(path) == b"ab1\n2\n"


def test_open_file_reads_blocks_and_pickles(ember, folder):
    ember.pipe(path := f"{folder}/a", b"one\ntwo\nthree\n")
    assert ember.read_block(path, 1, 5, b"\n") == b"two\n"
    with ember.open(path) as file:
        assert (file.size, file.readline()) == (14, b"one\n")
        assert pickle.loads(pickle.dumps(file)).read() == b"two\nthree\n"


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_chained_caches(ember, folder, tmp_path, cache):
    ember.pipe(f"{folder}/a", data := bytes(range(256)) * 100)
    options = {cache: {"cache_storage": str(tmp_path)}}
    with fsspec.open(f"{cache}::ember://{folder}/a", **options) as file:
        file.seek(1000)
        assert file.read() == data[1000:]


@pytest.mark.parametrize("compression", [None, "gzip", "bz2"])
@pytest.mark.parametrize("mode", ["w", "wb"])
def test_close_reports_data_that_was_not_stored(ember, folder, full_disks, mode, compression):
    file = ember.open(f"{folder}/a", mode, compression=compression)
    file.write("text" if mode == "w" else b"data")
    full_disks()
    with pytest.raises(OSError, match="No space"):
        file.close()


@pytest.mark.parametrize(("name", "decode"), [("a", bytes), ("a.gz", gzip.decompress)])
def test_forgotten_file_is_saved_or_reported(ember, folder, full_disks, capfd, name, decode):
    ember.open(path := f"{folder}/{name}", "w", compression="infer").write("text")
    assert decode(ember.cat(path)) == b"text"
    full_disks()
    ember.open(path, "w", compression="infer").write("text")
    assert "No space" in capfd.readouterr().err


def test_transaction_shows_nothing_until_it_ends(ember, folder):
    ember._client.write_files({f"{folder}/old": b"old"}, permissions=0o640)
    with ember.transaction:
        ember.pipe({f"{folder}/old": b"new"})
        ember.cp_file(f"{folder}/old", f"{folder}/copy")
        unclosed = ember.open(f"{folder}/a.gz", "w", compression="infer")
        unclosed.write("text")
        assert ember.cat(f"{folder}/*") == {f"{folder}/old": b"old"}
    assert all_names(ember, folder) == ["a.gz", "copy", "old"]
    assert gzip.decompress(ember.cat(f"{folder}/a.gz")) == b"text"
    assert ember.cat(f"{folder}/old") == b"new"
    assert ember.info(f"{folder}/old")["mode"] & 0o777 == 0o640


def test_failed_transaction_leaves_no_trace(ember, folder):
    ember.pipe(path := f"{folder}/old", b"old")
    with pytest.raises(ValueError, match="cannot wait for a commit"), ember.transaction:
        ember.pipe({path: b"new", f"{folder}/other": b""})
        ember.open(path, "ab")
    assert all_names(ember, folder) == ["old"] and ember.cat(path) == b"old"


def test_deferred_exclusive_create_loses_to_an_earlier_one(ember, folder):
    with ember.open(path := f"{folder}/a", "xb", autocommit=False) as late:
        late.write(b"late")
    ember.pipe(path, b"early", mode="create")
    with pytest.raises(FileExistsError):
        late.commit()
    late.discard()
    assert all_names(ember, folder) == ["a"] and ember.cat(path) == b"early"


@pytest.mark.parametrize("size_bytes", [10, 1 << 20])
def test_file_that_failed_is_never_committed(ember, folder, full_disks, size_bytes):
    ember.pipe(path := f"{folder}/a", b"whole")
    file = ember.open(path, "wb", autocommit=False)
    full_disks()
    with pytest.raises(OSError, match="No space"), file:
        file.write(bytes(size_bytes))
    with pytest.raises(OSError, match="not committed"):
        file.commit()
    assert ember.cat(path) == b"whole"


def test_failed_upload_keeps_the_old_file(ember, folder, full_disks):
    ember.pipe(path := f"{folder}/a", b"whole")
    full_disks()
    with pytest.raises(OSError, match="No space"):
        ember.put_file(__file__, path)
    assert all_names(ember, folder) == ["a"] and ember.cat(path) == b"whole"


def test_code_in_the_docs_runs(ember, folder):
    page = (Path(__file__).parents[3] / "docs/fsspec.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("".join(blocks).replace("/demo", folder), {})
