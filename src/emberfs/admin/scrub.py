"""Has every replica read back all that it stores, and mend it from the others."""

import asyncio

from emberfs.admin.cluster import Cluster
from emberfs.admin.paths import add_paths
from emberfs.admin.replicas import Comparison, report_absences
from emberfs.admin.report import Finding, Report
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.storage_pb2 import ScrubReply, ScrubRequest
from emberfs.runtime.tasks import all_of

ATTEMPTS = 3
"""A repair is also refused while the chunk is being written on the other replicas."""
_RETRY_SECONDS = 0.05


async def scrub(cluster: Cluster, report: Report) -> None:
    await cluster.await_health()
    report.checked.update(replicas=0, chunks=0, bytes=0)
    report_absences(cluster, report)
    chains: dict[int, list[int]] = {}
    for route in cluster.table.routes.values():
        # A replica cannot check what it does not know that it had. Copies made here are read below.
        async for _ in Comparison(cluster, report, route).run(repair=True, with_damaged=False):
            pass
        for disk in route.serving:
            chains.setdefault(disk, []).append(route.chain)
    await all_of(*(_scrub_disk(cluster, report, disk, some) for disk, some in chains.items()))
    try:
        await add_paths(cluster, report)
    except RpcError as error:
        # What was found matters more than what it is called.
        report.add(Finding("unchecked", f"the files' paths are unknown: {error}"))


async def _scrub_disk(cluster: Cluster, report: Report, disk: int, chains: list[int]) -> None:
    for chain in chains:
        request = ScrubRequest(chain=chain)
        try:
            while (reply := await _scrub_slice(cluster, report, disk, request)).progress.more:
                request.begin = reply.progress.resume
            report.checked["replicas"] += 1
        except RpcError as error:
            report.add(Finding("unchecked", f"chain {chain}: {error}"))


async def _scrub_slice(
    cluster: Cluster, report: Report, disk: int, request: ScrubRequest
) -> ScrubReply:
    name = cluster.name_of(disk)
    for attempt in range(ATTEMPTS):
        await asyncio.sleep(attempt * _RETRY_SECONDS)
        reply = await cluster.ask_disk(disk, methods.SCRUB, request)
        for key in reply.repaired:
            report.add_chunk("damaged-chunk", key, f"was damaged on {name}", repaired=True)
        if not reply.damaged:
            break
    for key in reply.damaged:
        report.add_chunk("damaged-chunk", key, f"is damaged on {name}, with no intact copy at hand")
    report.checked.update(chunks=reply.chunks, bytes=reply.checked_bytes)
    return reply
