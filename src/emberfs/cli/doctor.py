"""`emberfs doctor`."""

import asyncio
import json
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer

from emberfs.admin.doctor.finding import Finding, Verdict, examine, from_line
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import print_columns, printable
from emberfs.errors import SetupError

DEFAULT_TIMEOUT_SECONDS = 5
MAX_PRINTED = 10
"""Findings of one check. JSON has them all."""


def doctor(
    host_only: Annotated[bool, typer.Option("--host-only", help="Leave the cluster out.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Check this host, reach every service, and write and read through every chain.

    Each problem comes with its remedy. It exits 0 if there are only warnings.
    """
    from emberfs.admin.doctor.host import check_host
    from emberfs.admin.doctor.rdma import check_rdma

    findings = [examine("FUSE", _fuse), *check_host(), *check_rdma()]
    if not host_only:
        findings += _check_cluster(cluster, token, timeout)
    failed = [finding for finding in findings if finding.verdict == Verdict.FAILED]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print_columns(list(_rows(findings)))
    if failed:
        raise SetupError(f"{failed[0].detail}; {failed[0].remedy}")


def _fuse() -> str:
    """Here, since `admin` may not import the mount."""
    from emberfs.fuse import mount, mountpoint

    mount.check_binding()
    mountpoint.check_device()
    return "this user can mount"


def _check_cluster(url: str | None, token: str | None, timeout_seconds: float) -> list[Finding]:
    from emberfs.admin.doctor.cluster import check_cluster
    from emberfs.client.credentials import resolve
    from emberfs.client.failures import NotRunningError
    from emberfs.runtime import Runtime

    async def run() -> list[Finding]:
        return [each async for each in check_cluster(Runtime(), addresses, secret, timeout_seconds)]

    # It takes two connections to every disk.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        addresses, secret = resolve(url, token)
        return asyncio.run(run())
    except NotRunningError:
        detail = "none is named or running here, so only this host was checked"
        remedy = "name one in EMBERFS_CLUSTER, or start one with `emberfs up DIR`"
        return [Finding("cluster", Verdict.WARNING, detail, remedy)]
    except SetupError as error:
        return [from_line("cluster", Verdict.FAILED, str(error))]


def _rows(findings: list[Finding]) -> Iterator[list[str]]:
    totals = Counter(finding.check for finding in findings)
    seen: Counter[str] = Counter()
    for finding in findings:
        seen[finding.check] += 1
        if seen[finding.check] <= MAX_PRINTED:
            yield [finding.verdict, finding.check, printable(finding.detail)]
            if finding.remedy:
                yield ["", "", f"remedy: {printable(finding.remedy)}"]
        elif seen[finding.check] == MAX_PRINTED + 1:
            more = totals[finding.check] - MAX_PRINTED
            yield ["", finding.check, f"... and {more:,} more, which --json lists"]
