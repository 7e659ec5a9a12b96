"""Which source becomes which target, when files are moved or copied."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem


def settled(
    origin: AbstractFileSystem,
    sources: Any,
    destination: AbstractFileSystem,
    targets: Any,
    recursive: bool,
    maxdepth: int | None,
) -> tuple[Any, Any]:
    """The sources and targets to give to fsspec's `copy`, `get` or `put`.

    Left alone, those flatten a tree named by a `Path`, take "a[1]" for "a1", let one file
    replace another of the same call, and drop the end of the longer list.
    """
    sources, targets = _plain(sources), _plain(targets)
    if not isinstance(targets, str | list):
        return sources, targets
    if isinstance(sources, str):
        top = origin._strip_protocol(sources)
        if not (isinstance(targets, str) and has_magic(top) and origin.lexists(top)):
            return sources, targets
        into = destination._strip_protocol(targets)
        if (targets.endswith("/") or destination.isdir(into)) and not sources.endswith("/"):
            into = posixpath.join(into, posixpath.basename(top))
        if not origin.isdir(top):
            return [top], [into]
        found = list(origin.find(top, maxdepth, withdirs=maxdepth is None)) if recursive else []
        return found, [into + each.removeprefix(top) for each in found]
    if isinstance(targets, str):
        found = []
        for each in map(origin._strip_protocol, sources):
            if has_magic(each) and origin.lexists(each):
                found += origin.find(each, maxdepth, withdirs=True) if recursive else [each]
            else:
                found += origin.expand_path(each, recursive=recursive, maxdepth=maxdepth)
        sources, into = list(dict.fromkeys(found)), destination._strip_protocol(targets)
        targets = [posixpath.join(into, posixpath.basename(each)) for each in sources]
    if len(sources) != len(targets):
        raise ValueError(f"{len(sources)} sources have {len(targets)} targets; give one for each")
    if all(isinstance(each, str) for each in targets):  # `get` also writes to open files.
        old, new = map(origin._strip_protocol, sources), map(destination._strip_protocol, targets)
        pairs = list(dict.fromkeys(zip(old, new, strict=True)))
        if origin is destination:
            refuse_losses(pairs)
        refuse_shared(target for _, target in pairs)
    return sources, targets


def _plain(paths: Any) -> Any:
    if isinstance(paths, str | bytes | os.PathLike):
        return os.fsdecode(paths)
    return paths if hasattr(paths, "write") else list(map(_plain, paths))


def refuse_losses(pairs: Sequence[tuple[str, str]]) -> None:
    """For (source, target) on one file system, which are carried out in order."""
    refuse_shared(target for _, target in pairs)
    replaced = set()
    for source, target in pairs:
        if source in replaced:
            raise ValueError(
                f"{source!r} would be replaced before its own turn; list it earlier, or go by "
                "way of another name"
            )
        replaced.add(target)


def refuse_shared(targets: Iterable[str]) -> None:
    for target, count in Counter(targets).items():
        if count > 1:
            raise ValueError(f"{count} files would become {target!r}; give each its own name")
