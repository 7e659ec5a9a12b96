"""Which cluster to use: the arguments, else the environment, else the running local one."""

import codecs
import errno
import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from emberfs.address import parse_cluster_url
from emberfs.client.failures import NotRunningError, TokenError
from emberfs.net.tokens import without_tokens

MAX_REMEMBERED = 64
MAX_TOKEN_FILE_BYTES = 1 << 16


def resolve(url: str | None, token: str | None) -> tuple[tuple[str, ...], str]:
    """The managers' addresses and the token. Raises SetupError."""
    url = url or os.environ.get("EMBERFS_CLUSTER", "").strip()
    token = (token or os.environ.get("EMBERFS_TOKEN", "")).strip()
    token = token or read_token_file(os.environ.get("EMBERFS_TOKEN_FILE", "").strip())
    addresses = parse_cluster_url(url) if url else ()
    if addresses and token:
        return addresses, token
    for directory in filter(_running, _remembered()):
        local_url = _read(directory / "url")
        # A local token goes only to its own cluster, never to an address that the user typed.
        if local_url and (not addresses or set(addresses) <= set(parse_cluster_url(local_url))):
            token = token or _read(directory / "token")
            addresses = addresses or parse_cluster_url(local_url)
            break
    if not addresses:
        raise NotRunningError(
            errno.ECONNREFUSED,
            "no local cluster is running; start one with `emberfs up DIR`, "
            "or name one in EMBERFS_CLUSTER",
        )
    if not token:
        raise TokenError(
            errno.EACCES,
            f"there is no token for the cluster at {','.join(addresses)}; "
            "set EMBERFS_TOKEN to the one that `emberfs env DIR` prints",
        )
    return addresses, token


def read_token_file(path: str) -> str:
    """Empty only if `path` is."""
    if not path:
        return ""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(MAX_TOKEN_FILE_BYTES)
    except OSError as error:
        cause = f"cannot read the token file {without_tokens(path)}: {error.strerror}"
        raise TokenError(errno.EACCES, f"{cause}; name one that holds a token") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    token = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if not token or not token.isprintable():
        cause = "has more than a line of text" if token else "is empty"
        raise TokenError(errno.EACCES, f"the token file {path} {cause}; put just a token in it")
    return token


def remember_local(directory: Path) -> None:
    """Makes this the local cluster, for as long as it runs and no newer one does."""
    directory = directory.resolve()
    _store([directory, *(each for each in _remembered() if each != directory)])


def forget_local(directory: Path) -> None:
    remembered = _remembered()
    if directory.resolve() in remembered:
        _store([each for each in remembered if each != directory.resolve()])


def _running(directory: Path) -> bool:
    """A cluster that was killed leaves its URL behind, but not its lock on the directory."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # Closing would not release it if another thread has forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def _pointer() -> Path:
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.local/state")
    return Path(home, "emberfs", "local-clusters")


def _remembered() -> list[Path]:
    """Newest first. The file holds the paths, each ended by a NUL."""
    try:
        paths = _pointer().read_bytes().split(b"\0")
    except OSError:
        return []
    return [Path(os.fsdecode(path)) for path in paths if path]


def _store(directories: list[Path]) -> None:
    pointer = _pointer()
    # Without a writable home the cluster still works, through `emberfs env`.
    with suppress(OSError):
        pointer.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=pointer.parent, delete=False) as file:
            file.writelines(os.fsencode(each) + b"\0" for each in directories[:MAX_REMEMBERED])
        os.replace(file.name, pointer)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return ""
