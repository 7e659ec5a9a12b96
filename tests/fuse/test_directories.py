import ctypes
import os

import pytest

NAMES = [f"{number:05}" for number in range(2500)]


class Entry(ctypes.Structure):
    _fields_ = (
        ("inode", ctypes.c_uint64),
        ("offset", ctypes.c_int64),
        ("length", ctypes.c_ushort),
        ("type", ctypes.c_ubyte),
        ("name", ctypes.c_char * 256),
    )


class Stream:
    """The C library's directory stream, which can seek."""

    def __init__(self, path):
        self.libc = ctypes.CDLL(None)
        self.libc.opendir.restype = ctypes.c_void_p
        self.libc.readdir64.restype = ctypes.POINTER(Entry)
        self.libc.telldir.restype = ctypes.c_long
        self.stream = ctypes.c_void_p(self.libc.opendir(bytes(path)))
        assert self.stream

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.libc.closedir(self.stream)

    def __iter__(self):
        while entry := self.libc.readdir64(self.stream):
            yield entry.contents.name.decode(), entry.contents.inode

    def tell(self):
        return self.libc.telldir(self.stream)

    def seek(self, position):
        self.libc.seekdir(self.stream, ctypes.c_long(position))


@pytest.fixture
def crowded(a, cluster):
    with cluster.connect() as fs:
        fs.write_files({f"/{a.name}/{name}": b"" for name in NAMES})
    return a


def test_a_listing_has_the_dot_entries_and_each_entrys_type(a):
    (a / "directory").mkdir()
    (a / "link").symlink_to("nowhere")
    with Stream(a) as stream:
        inodes = dict(stream)
    assert inodes == {name: os.lstat(f"{a}/{name}").st_ino for name in inodes}
    assert sorted(inodes) == [".", "..", "directory", "link"]
    kinds = [(entry.is_dir(), entry.is_symlink()) for entry in os.scandir(a)]
    assert kinds == [(True, False), (False, True)]


def test_seeking_returns_to_any_told_position(crowded):
    with Stream(crowded) as stream:
        told = [(name, stream.tell()) for name, _ in stream]
        assert [name for name, _ in told] == [".", "..", *NAMES]
        for index in (2000, 0, 1, 1025, 1024, 2500, 513, 3, 1026):
            stream.seek(told[index][1])
            assert [name for name, _ in stream] == [name for name, _ in told[index + 1 :]]


def test_a_position_holds_in_a_stream_opened_later(crowded):
    with Stream(crowded) as stream:
        position = next(stream.tell() for name, _ in stream if name == NAMES[2200])
    with Stream(crowded) as stream:
        stream.seek(position)
        assert [name for name, _ in stream] == NAMES[2201:]


def test_rewinding_shows_what_changed(a, b):
    (a / "old").touch()
    with Stream(a) as stream:
        assert "old" in dict(stream)
        (b / "old").rename(b / "new")
        stream.seek(0)
        assert list(dict(stream)) == [".", "..", "new"]


def test_entries_that_stay_are_listed_once_while_others_come_and_go(crowded, b):
    listed = []
    for entry in os.scandir(crowded):
        listed.append(entry.name)
        if len(listed) % 50 == 0:
            (b / entry.name).unlink()
        if len(listed) % 170 == 0:
            (b / f"-{entry.name}").touch()
    assert listed == NAMES


def test_with_cached_names_a_listing_brings_all_attributes_along(crowded, cluster, mount_with):
    with mount_with("--cache-seconds", "600") as mount, mount.deadline():
        cached = mount.path / crowded.name
        for entry in os.scandir(cached):
            if entry.name.endswith("500"):
                (cached / entry.name).read_bytes()  # Reading outdates nothing.
        with cluster.connect() as fs:
            fs.rmtree(f"/{crowded.name}")
        assert all((cached / name).is_file() for name in NAMES)


def test_with_cached_names_a_listing_does_not_undo_a_write(crowded, mount_with):
    with mount_with("--cache-seconds", "600") as mount, mount.deadline():
        cached = mount.path / crowded.name
        with os.scandir(cached) as entries:
            next(entries)
            with open(cached / NAMES[1000], "r+b") as file:
                file.write(b"longer")
            assert sum(entry.stat().st_size for entry in entries) == 6


def test_with_cached_names_a_listing_does_not_bring_back_what_was_removed(crowded, mount_with):
    with mount_with("--cache-seconds", "600") as mount, mount.deadline():
        cached = mount.path / crowded.name
        with os.scandir(cached) as entries:
            next(entries)
            for name in NAMES[100:1000:10]:
                (cached / name).unlink()
            for entry in entries:
                assert os.path.exists(entry.path) == (entry.name not in NAMES[100:1000:10])


def test_seeking_far_back_after_changes_repeats_and_skips_nothing(crowded, cluster):
    with Stream(crowded) as stream:
        told = {name: stream.tell() for name, _ in stream}
        gone = {*NAMES[:600:7], *NAMES[1100:1110]}
        with cluster.connect() as fs:
            fs.write_files({f"/{crowded.name}/{name}+": b"" for name in NAMES[:2000:40]})
        for name in gone:
            (crowded / name).unlink()
        for index in (500, 1105, 7):
            stream.seek(told[NAMES[index]])
            stayed = [name for name, _ in stream if name in told and name not in gone]
            assert stayed == [name for name in NAMES[index + 1 :] if name not in gone]
