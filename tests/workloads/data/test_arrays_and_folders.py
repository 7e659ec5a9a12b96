import gzip
import io
import pickle
from itertools import product

import numpy as np
import pytest

import emberfs
from emberfs.workloads.data import DatasetError, FolderDataset, TokenDataset, shards


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))


def test_windows_stay_within_their_files(fs, home, put):
    put("a.bin", b"head" + np.arange(8, dtype="u2").tobytes())
    put("b.bin", b"head")
    put("c.bin", b"head" + np.arange(100, 104, dtype="u2").tobytes())
    dataset = TokenDataset(fs, home, 4, dtype="uint16", stride=3, header_bytes=4, astype="int64")
    assert everything(dataset).tolist() == [[0, 1, 2, 3], [3, 4, 5, 6], [100, 101, 102, 103]]
    assert dataset[-1].dtype == np.int64
    assert dataset.path(2) == f"{home}/c.bin"
    assert len(list(dataset)) == 3
    with pytest.raises(IndexError, match="index -4 is outside"):
        dataset[-4]
    with pytest.raises(TypeError, match="integers"):
        dataset.__getitems__([0.5])


def test_every_version_byte_order_and_element_order_of_npy_reads_alike(fs, put):
    forms = list(product([(1, 0), (2, 0), (3, 0)], ["<i4", ">i4"], "CF"))
    arrays = np.arange(len(forms) * 60).reshape(-1, 5, 3, 4)
    paths = [
        put(f"{number}.npy", npy(arrays[number].astype(dtype, order), version))
        for number, (version, dtype, order) in enumerate(forms)
    ]
    picks = np.random.default_rng(0).permutation(len(forms) * 5)
    assert np.array_equal(TokenDataset(fs, paths).__getitems__(picks), np.vstack(arrays)[picks])
    assert np.array_equal(everything(TokenDataset(fs, paths, 10)), arrays.reshape(-1, 10))


def test_a_long_npy_header_is_read(fs, put):
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1, 2)}".ljust(4085) + b"\n"
    path = put("a.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + b"\5\6")
    assert TokenDataset(fs, path)[0].tolist() == [5, 6]


ROWS = npy(np.zeros((4, 4), "u2"))


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.npy", ROWS[:-1], {}, "truncated.*offset 159"),
        ("a.npy", ROWS[:50], {}, "truncated.*offset 50"),
        ("a.npy", ROWS[:3], {}, "truncated.*offset 3"),
        ("a.npy", ROWS + ROWS, {}, "goes on after its array"),
        ("a.npy", ROWS.replace(b"}", b" "), {}, "damaged .npy header"),
        ("a.npy", ROWS.replace(b"NUMPY\1", b"NUMPY\4"), {}, "version 4"),
        ("a.npy", npy(np.array([None])), {}, "holds object"),
        ("a.npy", ROWS, {"dtype": "i4"}, "holds uint16"),
        ("a.npy", npy(np.zeros(4)), {}, "give a sequence_length"),
        ("a.bin", bytes(9), {"dtype": "u2"}, "truncated.*offset 8"),
        ("a.bin", bytes(8), {}, "give its type"),
        ("a.bin.gz", gzip.compress(bytes(8)), {"dtype": "u1"}, "compressed with gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_named_with_the_cause(fs, home, put, name, data, options, message):
    put(name, data)
    with pytest.raises(DatasetError, match=f"{name}.*{message}"):
        TokenDataset(fs, home, **options)


def test_paths_may_be_directories_patterns_and_ranges(fs, home, put):
    names = ["s-08.bin", "s-09.bin", "s-10.bin", "deep/er/x.bin", "[é]{a,b}.bin", ".hidden.bin"]
    for number, name in enumerate([*names, "notes.txt"]):
        put(name, bytes([number]))

    def found(*paths):
        dataset = TokenDataset(fs, [f"{home}/{path}" for path in paths], 1, dtype="u1")
        return everything(dataset).ravel().tolist()

    assert found("") == [4, 3, 0, 1, 2]
    assert found("s-{09..10}.bin", "s-{10,08}.bin") == [1, 2, 2, 0]
    assert found("s-0*", "**/x.bin", "*/*/x.bin") == [0, 1, 3, 3]
    assert found("[é]{a,b}.bin") == [4]
    for missing in ("s-{08..11}.bin", "t*", "s-11.bin"):
        with pytest.raises(FileNotFoundError):
            found(missing)


def test_a_batch_is_one_read_of_files_that_stay_open_within_a_bound(fs, put, monkeypatch):
    dataset = TokenDataset(fs, [put(f"{n}.bin", bytes([n])) for n in range(20)], 1, dtype="u1")
    everything(dataset)
    calls = []
    for name in ("open", "stat", "readinto_ranges"):
        real = getattr(fs, name)
        monkeypatch.setattr(fs, name, lambda *a, f=real, n=name, **k: calls.append(n) or f(*a, **k))
    everything(dataset)
    assert calls == ["readinto_ranges"]

    dataset.close()
    monkeypatch.setattr(shards, "MAX_OPEN_FILES", 3)
    for _ in range(2):
        assert everything(dataset).ravel().tolist() == list(range(20))
        assert len(dataset._shards._open) <= 3


def test_a_file_that_changes_under_a_dataset_is_an_error(fs, put):
    path = put("a.bin", bytes(100))
    dataset = TokenDataset(fs, path, 10, dtype="u1")
    fs.chmod(path, 0o600)
    dataset[0]
    fs.truncate(path, 55)
    with pytest.raises(DatasetError, match=r"a\.bin' is truncated.*offset 55"):
        dataset[9]
    put("a.bin", b"x" * 100)
    with pytest.raises(DatasetError, match="has changed"):
        pickle.loads(pickle.dumps(dataset))[0]


def test_a_subclass_keeps_its_own_getitem_in_a_batch(fs, put):
    class Doubled(TokenDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    assert everything(Doubled(fs, put("a.bin", b"\1\2"), 1, dtype="u1")) == [2, 4]


def test_a_folder_gives_its_files_with_their_classes(fs, home, put):
    for name in ("dog/2.JPG", "cat/deep/1.jpg", "cat/.DS_Store", "cat/._1.jpg", "README"):
        put(name, name.encode())
    put("cat/é\udcff.jpg", b"")
    fs.mkdir(f"{home}/cow")
    fs.symlink("..", f"{home}/dog/loop")
    made = FolderDataset(fs, home, suffixes=".jpg", labels=True, transform=bytes.upper)
    dataset = pickle.loads(pickle.dumps(made))
    assert everything(dataset) == [(b"CAT/DEEP/1.JPG", 0), (b"", 0), (b"DOG/2.JPG", 2)]
    assert dataset.classes == ["cat", "cow", "dog"]
    assert dataset.path(1) == f"{home}/cat/é\udcff.jpg"
    assert FolderDataset(fs, home)[0] == b"README"
    with pytest.raises(DatasetError, match="README' is in no class"):
        FolderDataset(fs, home, labels=True)
    with pytest.raises(FileNotFoundError, match=r"ends in \.png"):
        FolderDataset(fs, home, suffixes=[".png"])
    fs.symlink("nowhere", f"{home}/lost.jpg")
    with pytest.raises(FileNotFoundError, match=r"lost\.jpg"):
        FolderDataset(fs, home)


def test_a_users_token_reads_what_the_user_may(cluster, fs, home, put):
    token = cluster.run("token", "create", "arrays-user", "--uid", 1501).stdout.strip()
    path = put("a.npy", ROWS)
    fs.chmod(home, 0o755)
    fs.chmod(path, 0o644)
    with emberfs.connect(cluster.url, token=token) as user:
        assert len(everything(TokenDataset(user, home))) == 4
        assert FolderDataset(user, home)[0] == ROWS
        fs.chmod(path, 0o600)
        with pytest.raises(PermissionError):
            TokenDataset(user, home)


def test_a_pattern_or_a_set_gives_each_file_once_and_in_one_order(fs, home, put):
    def found(paths):
        return everything(TokenDataset(fs, paths, 1, dtype="u1")).ravel().tolist()

    names = ["run[1]/a.bin", "run[1]/s/b.bin", "run1/a.bin", *(f"more/{n}.bin" for n in range(9))]
    paths = [put(name, bytes([number])) for number, name in enumerate(names)]
    assert found(f"{home}/run[1]/*.bin") == [0]
    assert found(f"{home}/run[1]/**/*") == [0, 1]
    assert found(set(paths[3:])) == list(range(3, 12))
    fs.symlink("../run[1]", f"{home}/run1/linked")
    fs.symlink(".", f"{home}/run1/circle")
    assert found(f"{home}/run1/**/*.bin") == [2, 0, 1]


def test_a_token_that_does_not_fit_astype_is_not_wrapped_around(fs, put):
    path = put("a.bin", np.array([7, 50_256], "u2"))
    dataset = TokenDataset(fs, path, 1, dtype="uint16", astype="int16")
    assert dataset[0].tolist() == [7]
    with pytest.raises(DatasetError, match=r"a\.bin' holds 50256, which does not fit int16"):
        dataset[1]
