"""What the stored cluster holds. Frozen: it describes files that were written by an old commit."""

import hashlib
import os
import stat

MIB = 1 << 20
MTIME_NS = 1_700_000_000_123_456_789
ODD_NAME = b"/small/\xff caf\xc3\xa9\n"
USER = 1234


def pattern(seed, size):
    """Compresses well, yet no two blocks of it are alike."""
    blocks = (
        hashlib.sha256(f"{seed} {n}".encode()).digest() * 128 for n in range(size // 4096 + 1)
    )
    return b"".join(blocks)[:size]


FILES = {
    "/small/empty": b"",
    "/small/line": b"one line\n",
    ODD_NAME: b"an odd name",
    "/large": pattern("large", MIB + 5000),
    "/striped/chunks": pattern("chunks", 70_000),
    "/striped/overwritten": pattern("old", 5000) + b"new" + pattern("old", 20_000)[5003:],
    "/striped/truncated": pattern("cut", 9000) + bytes(21_000),
    "/striped/punched": pattern("hole", 4000) + bytes(13_000) + pattern("hole", 30_000)[17_000:],
    "/sparse": bytes(3 * MIB) + b"island" + bytes(MIB),
    "/home/private": b"the user's own",
}


def write(fs):
    for directory in ("/small", "/striped", "/home"):
        fs.mkdir(directory)
    fs.set_layout("/striped", chunk_bytes=8192, stripe=3)
    edited = {
        "/striped/overwritten": pattern("old", 20_000),
        "/striped/truncated": pattern("cut", 50_000),
        "/striped/punched": pattern("hole", 30_000),
        "/sparse": b"",
    }
    fs.write_files(FILES | edited)
    with fs.open("/striped/overwritten", "r+b") as file:
        file.pwrite(b"new", 5000)
    fs.truncate("/striped/truncated", 9000)
    fs.truncate("/striped/truncated", 30_000)
    with fs.open("/striped/punched", "r+b") as file:
        file.punch(4000, 13_000)
    with fs.open("/sparse", "r+b") as file:
        file.pwrite(b"island", 3 * MIB)
        file.truncate(4 * MIB + 6)
    fs.link("/small/line", "/hard")
    fs.symlink("small/line", "/soft")
    fs.setxattr("/large", "user.origin", b"\0\xff bytes")
    fs.setxattr("/small", "user.note", b"")
    fs.utime("/large", ns=(MTIME_NS, MTIME_NS))
    fs.chmod("/home/private", 0o600)
    fs.chown("/home/private", USER, USER)
    fs.chmod("/small/line", 0o600)


def verify(fs, as_user):
    assert dict(zip(FILES, fs.read_files(FILES), strict=True)) == FILES
    assert fs.listdir("/") == ["hard", "home", "large", "small", "soft", "sparse", "striped"]
    assert fs.listdir(b"/small") == [b"empty", b"line", os.path.basename(ODD_NAME)]
    assert (fs.stat("/hard").st_ino, fs.stat("/hard").st_nlink) == (fs.stat("/soft").st_ino, 2)
    assert fs.readlink("/soft") == "small/line"
    assert fs.getxattr("/large", "user.origin") == b"\0\xff bytes"
    assert fs.listxattr("/small") == ["user.note"]
    assert fs.stat("/large").st_mtime_ns == MTIME_NS
    layout = fs.layout("/striped")
    assert (layout.chunk_bytes, layout.stripe) == (8192, 3)
    private = fs.stat("/home/private")
    assert (private.st_uid, private.st_mode) == (USER, stat.S_IFREG | 0o600)
    assert as_user.read_files(["/home/private"]) == [FILES["/home/private"]]
    assert not as_user.access("/small/line", os.R_OK)
