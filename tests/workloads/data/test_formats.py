import bz2
import gzip
import io
import json
import lzma
import subprocess
import tarfile
import zlib

import pytest
import tfrecord
import webdataset

from emberfs.workloads.data import (
    DatasetError,
    JsonLinesDataset,
    TarDataset,
    TFRecordDataset,
    json_lines,
    window,
)

VALUES = [{"text": "é\u2028\x85\r\n 猫"}, [1, 2], "long " * 30, None, {"last": 1}]
LINES = [json.dumps(value, ensure_ascii=False).encode() for value in VALUES]
CLEAN = b"\n".join(LINES) + b"\n"
BOM = b"\xef\xbb\xbf"


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))


def tar_of(files, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def without_urls(samples):
    return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in samples]


@pytest.fixture
def records(tmp_path):
    writer = tfrecord.TFRecordWriter(path := str(tmp_path / "records"))
    for number in (0, 1, 2, 3, 3, 3):
        writer.write({"number": (number, "int"), "image": (b"x" * 30 * number**9, "byte")})
    writer.close()
    return (tmp_path / "records").read_bytes(), list(map(bytes, tfrecord.tfrecord_iterator(path)))


@pytest.mark.parametrize("block_bytes", [2, 1 << 20])
def test_json_lines_as_people_save_them_read_like_clean_ones(
    fs, home, put, monkeypatch, block_bytes
):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", block_bytes)
    forms = [
        CLEAN,
        CLEAN[:-1],
        BOM + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        BOM + b"\r\n" + b" \n\t \r\n\n  ".join(LINES) + b"\n\n ",
        b"\n".join(BOM + line for line in LINES),
    ]
    for number, data in enumerate([*forms, b"", BOM, b"\n"]):
        put(f"{number}.jsonl", data)
    for _ in ("built", "stored"):
        assert everything(JsonLinesDataset(fs, home)) == VALUES * len(forms)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN[:-4], f"truncated.*offset {CLEAN.index(LINES[-1])}"),
        (b"", "written in full"),
        (CLEAN[:11], "truncated.*offset 0"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "UTF-16"),
        (CLEAN.decode().encode("utf-32"), "UTF-32"),
        ('"é"'.encode("latin-1"), "not UTF-8 at offset 1"),
        (gzip.compress(CLEAN), "gzip"),
        (bz2.compress(CLEAN), "bzip2"),
        (lzma.compress(CLEAN), "xz"),
        (json.dumps(VALUES, indent=2).encode(), "one whole value on each line, as `jq"),
        (b"1\n{oops}\n3\n", "invalid JSON in the line at offset 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_lines_are_named_with_the_cause(fs, put, data, message):
    with pytest.raises(DatasetError, match=rf"a\.jsonl.*{message}"):
        everything(JsonLinesDataset(fs, put("a.jsonl", data)))


def test_tar_samples_are_those_that_webdataset_reads(fs, put, tmp_path):
    with webdataset.TarWriter(str(tmp_path / "own.tar")) as writer:
        for number in range(5):
            writer.write({"__key__": f"s{number}", "cls": number, "bin": b"x" * 40_000 * number})
    long = "d" * 90 + "/é.v1/" + "n" * 60
    files = [
        *[(f"{long}.JPG", b"1" * 512), ("README", b"-"), (f"{long}.seg.png", b"")],
        *[("__meta__/a.json", b"-"), ("./a.txt", b"2"), ("b.txt", b"3"), ("./a.cls", b"4")],
    ]
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        (tmp_path / f"python-{form}.tar").write_bytes(tar_of(files, form))
    (tree := tmp_path / "tree" / ("d" * 120)).mkdir(parents=True)
    for name in ("a.cls", "a.txt", "b" * 200 + ".txt"):
        (tree / name).write_text(name)
    (tree / "a.link").symlink_to("t" * 200)
    for form in ("gnu", "pax"):
        command = ["tar", "--sort=name", f"--format={form}", "-cf", f"{form}.tar", "tree"]
        subprocess.run(command, cwd=tmp_path, check=True)
    for archive in tmp_path.glob("*.tar"):
        with archive.open("rb") as stream:
            found = webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
            expected = without_urls(webdataset.tariterators.group_by_keys(found))
        samples = everything(TarDataset(fs, path := put(archive.name, archive.read_bytes())))
        assert without_urls(samples) == expected, archive.name
        assert samples[0]["__url__"] == path


def test_joined_archives_and_those_from_macos_read_like_clean_ones(fs, put):
    files = [("d/._a.jpg", b"-"), ("d/a.jpg", b"1"), ("d/._a.cls", b"-"), ("d/a.cls", b"2")]
    dataset = TarDataset(fs, put("a.tar", tar_of(files) + tar_of([("b.jpg", b"3")])))
    assert without_urls(dataset) == [
        {"__key__": "d/a", "jpg": b"1", "cls": b"2"},
        {"__key__": "b", "jpg": b"3"},
    ]


TAR = tar_of([("a.txt", b"1" * 600), ("b.txt", b"2" * 600)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated.*offset 0"),
        (TAR[:1536], "truncated.*end marker at offset 1536"),
        (TAR[:1600], "truncated.*header at offset 1536"),
        (TAR[:2100], "truncated.*'b.txt' at offset 1536"),
        (TAR.replace(b"b.txt", b"c.txt"), "no valid tar header at offset 1536"),
        (gzip.compress(TAR), "gzip"),
        (tar_of([("a.txt", b""), ("a.TXT", b"")]), "a second time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tar_shard_is_named_with_the_cause(fs, put, data, message):
    with pytest.raises(DatasetError, match=rf"a\.tar.*{message}"):
        TarDataset(fs, put("a.tar", data))


def test_records_are_those_that_tfrecord_reads(fs, home, put, records, monkeypatch):
    monkeypatch.setattr(window, "_DENSE_BYTES", 5)
    data, expected = records
    for name in ("a.tfrecord", "train-00000-of-00001"):
        put(name, data)
    assert everything(TFRecordDataset(fs, home)) == expected * 2
    parsed = TFRecordDataset(fs, home, transform=tfrecord.example_pb2.Example.FromString)
    assert parsed[3].features.feature["number"].int64_list.value == [3]


def test_a_bad_record_is_named_with_the_cause(fs, put, records):
    data, expected = records
    second = len(expected[0]) + 16

    def flipped(offset):
        return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]

    for bad, message in [
        (data[: second + 5], f"truncated.*offset {second}"),
        (data[: second + 50], f"truncated.*offset {second}"),
        (flipped(second), f"no valid record header at offset {second}"),
        (flipped(second + 50), f"wrong checksum in the record at offset {second}"),
        (gzip.compress(data), "gzip"),
        (zlib.compress(data), "zlib"),
    ]:
        with pytest.raises(DatasetError, match=rf"a\.tfrecord.*{message}"):
            everything(TFRecordDataset(fs, put("a.tfrecord", bad)))


def test_the_size_fields_of_huge_tar_members_are_understood(fs, put):
    pax = tarfile.TarInfo("a.txt")
    pax.pax_headers = {"size": "3"}
    gnu = bytearray(tarfile.TarInfo("b.txt").tobuf(tarfile.GNU_FORMAT))
    gnu[124:136], gnu[148:156] = b"\x80" + (3).to_bytes(11), b" " * 8
    gnu[148:155] = b"%06o\0" % sum(gnu)
    data = b"abc".ljust(512, b"\0")
    dataset = TarDataset(fs, put("a.tar", pax.tobuf() + data + gnu + data + bytes(1024)))
    assert [sample["txt"] for sample in dataset] == [b"abc", b"abc"]


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_tar_member_is_refused(fs, put, tmp_path, form):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 20)
    command = ["tar", "--sparse", f"--format={form}", "-cf", "-", "a.bin"]
    with pytest.raises(DatasetError, match="without --sparse"):
        TarDataset(fs, put("a.tar", subprocess.check_output(command, cwd=tmp_path)))
