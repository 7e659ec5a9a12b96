"""Which cluster and which path a URL names."""

import os
import re

from emberfs.address import SCHEME, parse_cluster_url
from emberfs.errors import SetupError

PathLike = str | bytes | os.PathLike[str]

_ANY_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|(?i:ember):/")


def split_url(url: PathLike) -> tuple[str | None, str]:
    """The cluster's URL, if one is named, and the absolute path. Nothing is percent-decoded."""
    path, cluster = os.fsdecode(url), None
    if path[: len(SCHEME)].lower() == SCHEME:
        hosts, _, path = path[len(SCHEME) :].partition("/")
        if "@" in hosts:
            raise ValueError("an ember:// URL takes no user or token; use the storage option token")
        if hosts:
            try:
                cluster = SCHEME + ",".join(parse_cluster_url(SCHEME + hosts))
            except SetupError:
                raise ValueError(
                    f"{hosts!r} in {os.fsdecode(url)!r} is not HOST:PORT; write "
                    f"{f'{SCHEME}/{hosts}/{path}'.rstrip('/')!r} for a path on the default "
                    f"cluster, or {SCHEME}HOST:PORT/path"
                ) from None
    elif _ANY_SCHEME.match(path):
        # Taken as a relative path, it would quietly make a directory called "ember:" or "s3:".
        raise ValueError(
            f"{path!r} is not an emberfs path; write {SCHEME}/path, and keep URLs out of pathlib"
        )
    # ".." is left to the cluster, which knows the symbolic links.
    return cluster, "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def path_on(cluster: str, url: PathLike) -> str:
    named, path = split_url(url)
    if named and set(parse_cluster_url(named)).isdisjoint(parse_cluster_url(cluster)):
        raise ValueError(
            f"{os.fsdecode(url)!r} is not on this file system's cluster, {cluster}; "
            "get its own from fsspec.url_to_fs"
        )
    return path
