"""The host's side of a mount: the directory, the device and the kernel's settings."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from emberfs.errors import SetupError

DEVICE = "/dev/fuse"
SUBTYPE = "emberfs"


def shown(path: Path) -> str:
    """The path as one shell word, on one line, with no control characters."""
    text = str(path)
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def check_device() -> None:
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.ENXIO):
            raise SetupError(
                f"this machine has no {DEVICE}; run `modprobe fuse`, or start the container with"
                f" --device {DEVICE} --cap-add SYS_ADMIN"
            ) from None
        raise SetupError(
            f"cannot open {DEVICE}: {error.strerror}; mount as root, or allow this user to open it"
        ) from None
    if os.geteuid() and not shutil.which("fusermount3"):
        raise SetupError("mounting without root needs fusermount3; install the package fuse3")


def check_directory(mountpoint: Path) -> Path:
    """Returns the path as the kernel will list it."""
    path = Path(os.path.realpath(mountpoint))
    try:
        # Unlike stat, which the kernel may answer from its cache, this reaches a FUSE server.
        os.statvfs(path)
        mode = os.stat(path).st_mode
    except OSError as error:
        if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
            raise SetupError(
                f"{shown(path)} is a stale mount whose process has ended;"
                f" clear it with `fusermount3 -uz {shown(path)}`"
            ) from None
        if error.errno == errno.ENOENT:
            raise SetupError(
                f"the mount point {shown(path)} does not exist; create it with mkdir"
            ) from None
        raise SetupError(
            f"cannot use {shown(path)} as a mount point: {error.strerror}; choose another directory"
        ) from None
    if not stat.S_ISDIR(mode):
        raise SetupError(f"the mount point {shown(path)} is not a directory; choose a directory")
    if device_number(path):
        raise SetupError(
            f"emberfs is already mounted on {shown(path)}; unmount it or choose another directory"
        )
    return path


def device_number(path: Path) -> str | None:
    """MAJOR:MINOR of the emberfs mount on `path`, found without calling into it."""
    for line in reversed(Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]):
        fields = line.split(b" ")
        where = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        if where == os.fsencode(path):
            kind = fields[fields.index(b"-", 6) + 1]
            return fields[2].decode() if kind == f"fuse.{SUBTYPE}".encode() else None
    return None


def attach(path: Path, mount: Callable[[bytes], bool]) -> None:
    """Mounts, turning what libfuse and fusermount3 print on failure into one line."""
    with tempfile.TemporaryFile() as complaints:
        standard_error = os.dup(2)
        os.dup2(complaints.fileno(), 2)
        try:
            if mount(os.fsencode(path)):
                return
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        complaints.seek(0)
        said = " ".join(complaints.read(1000).decode(errors="replace").split())
    cause = "".join(character for character in said if character.isprintable())
    if "user_allow_other" in cause:
        raise SetupError(
            "only root may use --allow-other on this machine;"
            " add the line user_allow_other to /etc/fuse.conf"
        )
    if os.geteuid() and _lacks_setuid_helper():
        raise SetupError(
            "only root may mount on this machine, since fusermount3 is not setuid root;"
            " ask its administrator, or use the Python API"
        )
    raise SetupError(
        f"cannot mount on {shown(path)} ({cause}); choose a directory that you own,"
        " and in a container add --cap-add SYS_ADMIN"
    )


def _lacks_setuid_helper() -> bool:
    helper = shutil.which("fusermount3")
    return not (helper and os.stat(helper).st_mode & stat.S_ISUID)


def raise_read_ahead(path: Path, size_bytes: int) -> None:
    """FUSE itself can only lower it. Without root or a writable /sys it stays at 128 KiB."""
    if device := device_number(path):
        with contextlib.suppress(OSError):
            Path(f"/sys/class/bdi/{device}/read_ahead_kb").write_text(str(size_bytes >> 10))
