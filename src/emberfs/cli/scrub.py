"""`emberfs scrub`."""

from emberfs.cli.checking import DEFAULT_TIMEOUT_SECONDS, JsonOption, run_check
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption

_REMEDIES = {
    "unchecked": "see `emberfs status`, and scrub again once the cluster is healthy",
    "": "replace the files named from another copy, or remove them",
}


def scrub(
    as_json: JsonOption = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Read back every replica of every chunk, and repair what is damaged.

    It is safe on a busy cluster, and exits 0 only if every replica is intact afterwards.
    """
    from emberfs.admin.scrub import scrub as check

    run_check(check, cluster, token, timeout, as_json=as_json, remedies=_REMEDIES)
