"""Runs the cluster's part of `emberfs doctor` in this process."""

import asyncio

from emberfs.admin.doctor.cluster import check_cluster
from emberfs.runtime import Runtime
from tests.support.cluster import wait_until


def examine(services, seconds=30, token=None):
    async def run():
        checks = check_cluster(Runtime(), services.addresses, token or services.token, seconds)
        return [finding async for finding in checks]

    findings = asyncio.run(run())
    assert all(bool(each.remedy) == (each.verdict != "ok") for each in findings)
    return [f"{each.verdict} {each.check}: {each.detail}" for each in findings]


def await_finding(services, *words, seconds=1):
    """With so short a timeout, a busy machine can fail a run in other ways first."""

    def found():
        lines = examine(services, seconds)
        print(*lines, sep="\n", end="\n\n", flush=True)
        return any(all(word in line for word in words) for line in lines) and lines

    return wait_until(found, f"doctor says {words}")


def failures(lines):
    return [line for line in lines if line.startswith("failed")]
