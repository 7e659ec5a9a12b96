"""The part of a repair that follows the load of a dump that is older than the disks."""

from emberfs.admin.cluster import Cluster
from emberfs.admin.report import Finding, Report
from emberfs.proto import methods
from emberfs.proto.meta_pb2 import ScanRequest


async def discard_lost(cluster: Cluster, report: Report) -> None:
    async for page in cluster.scan(ScanRequest.ENTRIES, check=False, method=methods.DISCARD_LOST):
        for flaw in page.flaws:
            entry = flaw.entry.directory, flaw.entry.name
            message = f"removed, since {flaw.message}"
            report.add(Finding(flaw.kind, message, flaw.inode, entry, repaired=True))
