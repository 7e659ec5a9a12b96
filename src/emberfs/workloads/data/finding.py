"""From what a user names to a list of files, in an order that every rank agrees on."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

from emberfs import Client, DirEntry

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths: TypeAlias = Path | Iterable[Path]
Found: TypeAlias = tuple[str, os.stat_result]

COMPRESSED_SUFFIX = r"\.(gz|gzip|tgz|zst|zstd|bz2|xz|lz4|zip|npz)"
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?[]")


def find_files(fs: Client, paths: Paths, suffix: str) -> list[Found]:
    """A directory stands for the files below it whose names end in the expression `suffix`."""
    # Compressed ones too, so that they are refused rather than silently left out.
    wanted = re.compile(rf"({suffix})({COMPRESSED_SUFFIX})?$", re.IGNORECASE)
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    if isinstance(given, set | frozenset):  # Each process has an order of its own for these.
        given = sorted(given, key=os.fsencode)
    found = [file for path in given for file in _expand(fs, os.fsdecode(path), wanted)]
    if not found:
        raise ValueError("the list of paths is empty; name at least one file")
    return found


def files_below(
    fs: Client, directory: str, ancestors: tuple[int, ...] = ()
) -> Iterator[DirEntry[str]]:
    """Depth first, in byte order. Hidden names are left out, and links followed."""
    ancestors = ancestors or (fs.stat(directory).st_ino,)
    for entry in fs.scandir(directory):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if (inode := entry.stat().st_ino) not in ancestors:
                yield from files_below(fs, entry.path, (*ancestors, inode))
        elif entry.is_file() or entry.is_symlink():  # A broken link is a lost file, to be reported.
            yield entry


def _expand(fs: Client, path: str, wanted: re.Pattern[str]) -> list[Found]:
    try:
        return _files_at(fs, (path, fs.stat(path)), wanted)
    except FileNotFoundError as error:
        braces = _BRACES.search(path)
        if error.filename != path or not (braces or _WILDCARD.search(path)):
            raise
    if braces:
        before, after = path[: braces.start()], path[braces.end() :]
        choices = (before + choice + after for choice in _choices(braces))
        return [file for choice in choices for file in _expand(fs, choice, wanted)]
    matches = list(_glob(fs, "/", [part for part in path.split("/") if part]))
    if not matches:
        raise FileNotFoundError(errno.ENOENT, "no file matches this pattern", path)
    # "**/*" matches a directory, and each file in it again.
    return list(dict(file for match in matches for file in _files_at(fs, match, wanted)).items())


def _files_at(fs: Client, found: Found, wanted: re.Pattern[str]) -> list[Found]:
    path, status = found
    if not stat.S_ISDIR(status.st_mode):
        return [found]
    files = [(each.path, each.stat()) for each in files_below(fs, path) if wanted.search(each.name)]
    if not files:
        message = "no file here has this format's suffix; name the files, or give a pattern with *"
        raise FileNotFoundError(errno.ENOENT, message, path)
    return files


def _choices(braces: re.Match[str]) -> Iterable[str]:
    first, last, listed = braces.groups()
    if listed:
        return listed.split(",")
    step = 1 if int(first) <= int(last) else -1
    width = min(len(first), len(last))
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def _glob(
    fs: Client, directory: str, parts: list[str], ancestors: tuple[int, ...] = ()
) -> Iterator[Found]:
    part, rest = parts[0], parts[1:]
    path = posixpath.join(directory, part)
    if not _WILDCARD.search(part) or (rest and fs.isdir(path)):
        if not rest and fs.lexists(path):
            yield path, fs.stat(path)
        elif rest and fs.isdir(path):
            yield from _glob(fs, path, rest)
        return
    if part == "**":
        if not rest:
            yield from ((entry.path, entry.stat()) for entry in files_below(fs, directory))
            return
        if (inode := fs.stat(directory).st_ino) in ancestors:
            return
        ancestors = (*ancestors, inode)
        yield from _glob(fs, directory, rest)
    for entry in fs.scandir(directory):
        if not fnmatchcase(entry.name, part) or (entry.name[0] == "." and part[0] != "."):
            continue
        if not rest:
            yield entry.path, entry.stat()
        elif entry.is_dir():
            yield from _glob(fs, entry.path, parts if part == "**" else rest, ancestors)
