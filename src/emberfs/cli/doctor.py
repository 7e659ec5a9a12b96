"""`emberfs doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from emberfs.admin.doctor.finding import Finding, Verdict, examine
from emberfs.cli.text import print_columns, printable
from emberfs.errors import SetupError


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check this host for FUSE, io_uring, RDMA and limits, and say how to mend what is missing.

    It needs no cluster, and exits 0 if only optional things are missing.
    """
    from emberfs.admin.doctor.host import check_host
    from emberfs.admin.doctor.rdma import check_rdma

    findings = [examine("FUSE", _fuse), *check_host(), *check_rdma()]
    failed = [finding for finding in findings if finding.verdict == Verdict.FAILED]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": list(map(asdict, findings))}, indent=2))
    else:
        print_columns([row for finding in findings for row in _rows(finding)])
    if failed:
        raise SetupError(f"{failed[0].detail}; {failed[0].remedy}")


def _fuse() -> str:
    """Here, since `admin` may not import the mount."""
    from emberfs.fuse import mount, mountpoint

    mount.check_binding()
    mountpoint.check_device()
    return "this user can mount"


def _rows(finding: Finding) -> list[list[str]]:
    rows = [[finding.verdict, finding.check, printable(finding.detail)]]
    if finding.remedy:
        rows.append(["", "", f"remedy: {printable(finding.remedy)}"])
    return rows
