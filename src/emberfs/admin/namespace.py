"""Checks the namespace: what meta sees in each page, and the counts that span all of them."""

from array import array
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from emberfs.admin.cluster import Cluster
from emberfs.admin.report import Finding, Report
from emberfs.proto.meta_pb2 import InodeFacts, ScanReply, ScanRequest

MAX_RECOUNTS = 16
"""Of an inode that changes during every count, and never comes out right."""
RECOUNTED_AT_ONCE = 200_000


async def check_namespace(cluster: Cluster, report: Report) -> None:
    suspects = await _first_count(cluster, report)
    for start in range(0, len(suspects), RECOUNTED_AT_ONCE):
        unsettled = suspects[start : start + RECOUNTED_AT_ONCE].tolist()
        for _ in range(MAX_RECOUNTS):
            if unsettled:
                unsettled = await _recount(cluster, report, unsettled)
        for number in unsettled:
            report.add(Finding("unchecked", "it changed during every count of its links", number))


async def _first_count(cluster: Cluster, report: Report) -> NDArray[np.uint64]:
    """The inodes whose counts are off. On a busy cluster most of them have merely changed."""
    claims, named, parents = array("Q"), array("Q"), array("Q")
    async for page in cluster.scan(ScanRequest.INODES, check=True):
        _take_flaws(page, report)
        report.checked["inodes"] += len(page.inodes)
        for facts in page.inodes:
            claims.extend((facts.id, facts.names, facts.subdirectories))
    async for page in cluster.scan(ScanRequest.ENTRIES, check=True):
        _take_flaws(page, report)
        report.checked["entries"] += len(page.entries)
        named.extend(entry.id for entry in page.entries)
        parents.extend(entry.directory for entry in page.entries if entry.is_directory)
    async for page in cluster.scan(ScanRequest.INDEXES, check=True):
        _take_flaws(page, report)

    numbers, names, subdirectories = np.frombuffer(claims, np.uint64).reshape(-1, 3).T
    off = _occurrences(numbers, named) != names
    off |= _occurrences(numbers, parents) != subdirectories
    suspects: NDArray[np.uint64] = numbers[off]
    return suspects


def _occurrences(numbers: NDArray[np.uint64], among: "array[int]") -> NDArray[np.uint64]:
    ordered = np.frombuffer(among, np.uint64)
    ordered.sort()
    counts = ordered.searchsorted(numbers, "right")
    counts -= ordered.searchsorted(numbers, "left")
    return counts.view(np.uint64)


def _take_flaws(page: ScanReply, report: Report) -> None:
    for flaw in page.flaws:
        entry = (flaw.entry.directory, flaw.entry.name) if flaw.HasField("entry") else None
        report.add(Finding(flaw.kind, flaw.message, flaw.inode, entry))


async def _recount(cluster: Cluster, report: Report, suspects: list[int]) -> list[int]:
    """Returns those that are still in doubt.

    If an inode's stamp is the same before and after a scan, none of its names moved meanwhile, so
    the scan met each of them once.
    """
    before = await cluster.examine(suspects)
    before = {n: facts for n, facts in before.items() if facts.state == InodeFacts.PRESENT}
    if not before:
        return []
    names: Counter[int] = Counter()
    subdirectories: Counter[int] = Counter()
    async for page in cluster.scan(ScanRequest.ENTRIES, check=False):
        for entry in page.entries:
            if entry.id in before:
                names[entry.id] += 1
            if entry.is_directory and entry.directory in before:
                subdirectories[entry.directory] += 1
    unsettled = []
    for number, facts in (await cluster.examine(list(before))).items():
        finding = _judge(facts, names[number], subdirectories[number])
        if finding and facts.stamp == before[number].stamp:
            report.add(finding)
        elif finding:
            unsettled.append(number)
    return unsettled


def _judge(facts: InodeFacts, names: int, subdirectories: int) -> Finding | None:
    if facts.state != InodeFacts.PRESENT:
        return None
    if facts.names and not names:
        return Finding("unreachable-inode", "no entry names it", facts.id)
    if facts.names != names:
        message = f"its names are counted as {facts.names}, but it has {names}"
    elif facts.subdirectories != subdirectories:
        message = (
            f"its subdirectories are counted as {facts.subdirectories}, but it has {subdirectories}"
        )
    else:
        return None
    return Finding("link-count", message, facts.id)
