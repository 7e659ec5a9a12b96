"""Has every replica read back all that it stores, and mend it from the others."""

import asyncio

from emberfs.admin.cluster import Cluster, MovedError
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
MAX_ROUNDS = 8
"""A further round takes the replicas that have replaced those of the last."""


async def scrub(cluster: Cluster, report: Report) -> None:
    await cluster.await_health()
    report.checked.update(replicas=0, chunks=0, bytes=0)
    report_absences(cluster, report)
    chains = list(cluster.table.routes)
    for chain in chains:
        # A replica cannot check what it does not know that it had. Copies made here are read below.
        async for _ in Comparison(cluster, report, chain).run(repair=True, with_damaged=False):
            pass
    await _scrub_replicas(cluster, report, chains)
    try:
        await add_paths(cluster, report)
    except RpcError as error:
        # What was found matters more than what it is called.
        report.add(Finding("unchecked", f"the files' paths are unknown: {error}"))


async def _scrub_replicas(cluster: Cluster, report: Report, chains: list[int]) -> None:
    tried: dict[int, set[int]] = {chain: set() for chain in chains}
    for _ in range(MAX_ROUNDS):
        by_disk: dict[int, list[int]] = {}
        for chain in chains:
            serving = cluster.route(chain).serving
            for disk in set(serving) - tried[chain]:
                by_disk.setdefault(disk, []).append(chain)
            tried[chain] = set(serving)
        await all_of(*(_scrub_disk(cluster, report, disk, some) for disk, some in by_disk.items()))
        await cluster.refresh()
        # One that left may have deleted its chunks before they were read.
        chains = [chain for chain in chains if tried[chain] - set(cluster.route(chain).serving)]
        if not chains:
            return
    for chain in chains:
        report.add(Finding("unchecked", f"chain {chain} keeps changing"))


async def _scrub_disk(cluster: Cluster, report: Report, disk: int, chains: list[int]) -> None:
    for chain in chains:
        request = ScrubRequest(chain=chain)
        try:
            while (reply := await _scrub_slice(cluster, report, disk, request)).progress.more:
                request.begin = reply.progress.resume
            report.checked["replicas"] += 1
        except MovedError:
            pass
        except RpcError as error:
            report.add(Finding("unchecked", f"chain {chain}: {error}"))


async def _scrub_slice(
    cluster: Cluster, report: Report, disk: int, request: ScrubRequest
) -> ScrubReply:
    name, chain = cluster.name_of(disk), request.chain
    refusals = 0
    for attempt in range(ATTEMPTS * MAX_ROUNDS):
        await asyncio.sleep(attempt * _RETRY_SECONDS)
        version = cluster.route(chain).version
        reply = await cluster.ask_replica(chain, disk, methods.SCRUB, request)
        for key in reply.repaired:
            report.add_chunk("damaged-chunk", key, f"was damaged on {name}", repaired=True)
        if not reply.damaged:
            break
        # Peers also refuse while they disagree about the chain's version.
        await cluster.refresh()
        refusals = refusals + 1 if cluster.route(chain).version == version else 0
        if refusals == ATTEMPTS:
            break
    for key in reply.damaged:
        report.add_chunk("damaged-chunk", key, f"is damaged on {name}, with no intact copy at hand")
    report.checked.update(chunks=reply.chunks, bytes=reply.checked_bytes)
    return reply
