"""Checks that the namespace and the chains agree, each with itself and with one another."""

from emberfs.admin.backup.lost import discard_lost
from emberfs.admin.cluster import Cluster
from emberfs.admin.namespace import check_namespace
from emberfs.admin.orphans import Orphans, free
from emberfs.admin.paths import add_paths
from emberfs.admin.replicas import Comparison, report_absences
from emberfs.admin.report import Finding, Report
from emberfs.chunk import EPOCH_INDEX, KEY, chain_of
from emberfs.proto.common_pb2 import Content
from emberfs.proto.meta_pb2 import InodeFacts

_UNOWNED = (InodeFacts.GONE, InodeFacts.NEVER_ISSUED)


async def fsck(cluster: Cluster, report: Report, *, repair: bool = False) -> None:
    """With `repair`, also unlinks lost files, frees orphaned chunks and mends replicas."""
    await cluster.await_health()
    report.checked.update(inodes=0, entries=0, chunks=0)
    if repair:
        await discard_lost(cluster, report)
    await check_namespace(cluster, report)
    # Chunks that look ownerless in damaged metadata may be all that is left of a file.
    trusted = report.kinds.keys() <= {"cut-file"}
    complete = True
    report_absences(cluster, report)
    orphans: Orphans = {}
    for chain in cluster.table.routes:
        comparison = Comparison(cluster, report, chain)
        orphans[chain] = {}
        async for keys in comparison.run(repair=repair, with_damaged=True):
            report.checked["chunks"] += len(keys)
            trusted &= await _check_owners(cluster, report, comparison, keys, orphans[chain])
        complete &= comparison.complete
    doubt = "" if complete else "a chain could not be listed"
    doubt = doubt if trusted else "the metadata is in doubt"
    await _settle_orphans(cluster, report, orphans, repair=repair, doubt=doubt)
    await add_paths(cluster, report)


async def _check_owners(
    cluster: Cluster,
    report: Report,
    comparison: Comparison,
    keys: list[bytes],
    orphans: dict[int, int],
) -> bool:
    """False if the chunks cast doubt on the metadata.

    An inode is stored before its first chunk is written, and its record in the collector's queue
    stays until the last is freed. So a chunk that is there both before and after a moment at which
    neither exists belongs to nothing, and never will.
    """
    places = [KEY.unpack(key) for key in keys]
    owners = await cluster.examine(list(dict.fromkeys(content for _, content, _ in places)))
    trusted = True
    for key, (chain, content, index) in zip(keys, places, strict=True):
        owner = owners[content]
        if owner.state == InodeFacts.PRESENT and not _belongs(owner.content, chain, index):
            report.add_chunk("misplaced-chunk", key, "is not where the file's layout puts it")
            trusted = False
    for content, owner in owners.items():
        if owner.state in _UNOWNED and content not in orphans:
            if count := await comparison.count(content):
                orphans[content] = count
            if owner.state == InodeFacts.NEVER_ISSUED:
                message = "it has chunks, but was never made: the metadata is older than the disks"
                report.add(Finding("stale-metadata", message, content))
                trusted = False
    return trusted


def _belongs(content: Content, chain: int, index: int) -> bool:
    if index == EPOCH_INDEX:
        return chain in content.chains
    return (
        bool(content.chains) and chain_of(content, index) == chain and (content.wide or not index)
    )


async def _settle_orphans(
    cluster: Cluster, report: Report, orphans: Orphans, *, repair: bool, doubt: str
) -> None:
    left = await free(cluster, orphans) if repair and not doubt else {}
    for chain, counts in orphans.items():
        for content, count in counts.items():
            excuse = f", kept because {doubt}" if repair and doubt else ""
            excuse += f", not freed: {left[content]}" if content in left else ""
            message = f"it is gone, but has chunks on chain {chain} ({count}){excuse}"
            report.add(Finding("orphaned-chunks", message, content, repaired=repair and not excuse))
