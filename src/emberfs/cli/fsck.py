"""`emberfs fsck`."""

from functools import partial
from typing import Annotated

import typer

from emberfs.cli.checking import DEFAULT_TIMEOUT_SECONDS, JsonOption, run_check
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

_RESTORE = (
    "the metadata store is damaged or out of date, so copy your files to a new cluster, or restore "
    "a dump with `emberfs load`"
)
_SALVAGE = "salvage, overwrite or remove each cut-file, as docs/backup.md describes"
_METADATA_KINDS = (
    "stale-metadata",
    "damaged-inode",
    "damaged-entry",
    "dangling-entry",
    "unreachable-inode",
    "wrong-parent",
    "link-count",
    "bad-index",
    "misplaced-chunk",
)


def fsck(
    repair: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="Free orphaned chunks, restore what a replica has lost, and unlink lost files.",
        ),
    ] = False,
    as_json: JsonOption = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Check the namespace, link counts, replica agreement and orphaned chunks.

    It is safe on a busy cluster, changes nothing without --repair, and exits 0 only if all is well.
    """
    from emberfs.admin.fsck import fsck as check

    remedies = {
        **dict.fromkeys(_METADATA_KINDS, _RESTORE),
        "unchecked": "see `emberfs status`, and check again once the cluster is healthy",
        "cut-file": _SALVAGE + ("" if repair else ", and run `emberfs fsck --repair` for any rest"),
        "": "replace the files named" if repair else "run `emberfs fsck --repair`",
    }
    run_check(
        partial(check, repair=repair), cluster, token, timeout, as_json=as_json, remedies=remedies
    )
