"""What `fsck` and `scrub` share: running a check with its progress, and printing the report."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emberfs.cli.text import counted, printable, show_name, show_size, tell

if TYPE_CHECKING:
    from emberfs.admin.cluster import Cluster
    from emberfs.admin.report import Finding, Report

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Check = Callable[["Cluster", "Report"], Coroutine[Any, Any, None]]

DEFAULT_TIMEOUT_SECONDS = 30
_TERMINAL_SECONDS = 0.25
_LOG_SECONDS = 10.0
_SINGULAR = {"inodes": "inode", "entries": "entry", "chunks": "chunk", "replicas": "replica"}


def run_check(
    check: Check,
    url: str | None,
    token: str | None,
    timeout_seconds: float,
    *,
    as_json: bool,
    remedies: Mapping[str, str],
) -> None:
    """Exits with 1 if anything remains. `remedies` are by kind, most urgent first; "" is any."""
    from emberfs.admin.cluster import Cluster
    from emberfs.admin.report import Report
    from emberfs.client.credentials import resolve
    from emberfs.runtime import Runtime

    addresses, token = resolve(url, token)
    report = Report()

    async def run() -> None:
        async with Cluster(Runtime(), addresses, token, timeout_seconds) as cluster:
            progress = asyncio.create_task(_show_progress(cluster, report))
            try:
                await check(cluster, report)
            finally:
                progress.cancel()
                await asyncio.gather(progress, return_exceptions=True)

    asyncio.run(run())
    if as_json:
        print(json.dumps(_document(report), indent=2))
    else:
        _print_report(report)
    if report.remaining:
        kinds = {"", *(finding.kind for finding in report.findings if not finding.repaired)}
        remedy = next(remedy for kind, remedy in remedies.items() if kind in kinds)
        sys.stdout.flush()
        tell("error", f"{counted(report.remaining, 'problem')} left; {remedy}")
        raise typer.Exit(1)


async def _show_progress(cluster: "Cluster", report: "Report") -> None:
    """In place on a terminal, and otherwise seldom enough for a log."""
    terminal = sys.stderr.isatty()
    started = time.monotonic()
    try:
        while True:
            await asyncio.sleep(_TERMINAL_SECONDS if terminal else _LOG_SECONDS)
            line = _checked(report) or "waiting for every replica to serve"
            total_bytes = sum(service.used_bytes for service in cluster.status.services)
            if "bytes" in report.checked and total_bytes:
                line += f" ({min(report.checked['bytes'] / total_bytes, 1):.0%})"
            line = f"{time.monotonic() - started:.0f} s: {line}"
            sys.stderr.write(f"\r\x1b[K{line}" if terminal else f"{line}\n")
            sys.stderr.flush()
    finally:
        if terminal:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()


def _checked(report: "Report") -> str:
    return ", ".join(
        show_size(count)
        if unit == "bytes"
        else f"{count:,} {_SINGULAR[unit] if count == 1 else unit}"
        for unit, count in report.checked.items()
    )


def _print_report(report: "Report") -> None:
    for finding in report.findings:
        print(_line(finding))
    if unlisted := report.repaired + report.remaining - len(report.findings):
        print(f"... and {unlisted:,} more")
    verdict = f"{counted(report.remaining, 'problem')} left" if report.remaining else "all is well"
    repaired = f"{report.repaired:,} repaired, " if report.repaired else ""
    print(f"Checked {_checked(report)}: {repaired}{verdict}.")


def _line(finding: "Finding") -> str:
    subject = ", ".join(map(show_name, finding.paths))
    if not subject and finding.inode:
        subject = f"inode {finding.inode}"
    parts = ["repaired" if finding.repaired else finding.kind, subject, printable(finding.message)]
    return ": ".join(filter(None, parts))


def _document(report: "Report") -> dict[str, Any]:
    return {
        "ok": not report.remaining,
        "checked": report.checked,
        "repaired": report.repaired,
        "remaining": report.remaining,
        "findings": [
            {
                "kind": finding.kind,
                "message": finding.message,
                "inode": finding.inode or None,
                "paths": [os.fsdecode(path) for path in finding.paths],
                "repaired": finding.repaired,
            }
            for finding in report.findings
        ],
    }
