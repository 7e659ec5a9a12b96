"""Frees chunks that belong to no file.

After a load they may belong to files of a later dump, whose load must not take a partly freed file
for a sparse one. So, as the collector does, this marks a content first and frees the mark last.
"""

from collections import Counter

from emberfs.admin.cluster import Cluster
from emberfs.chunk import DEFAULT_CHUNK_BYTES, MAX_FILE_BYTES
from emberfs.errors import RpcError
from emberfs.meta.collector import FREED_AT_ONCE, REMOVAL_EPOCH
from emberfs.proto.common_pb2 import Content
from emberfs.runtime.tasks import all_of

Orphans = dict[int, dict[int, int]]
"""By chain and content, the number of chunks."""


async def free(cluster: Cluster, orphans: Orphans) -> dict[int, str]:
    """They must be those of every chain. Returns why not, for each content that is left."""
    totals: Counter[int] = Counter()
    homes: dict[int, int] = {}
    for chain, counts in orphans.items():
        totals.update(counts)
        homes |= dict.fromkeys(counts, chain)

    async def mark(chain: int, contents: list[int]) -> None:
        marks = [
            Content(id=each, chains=[chain], chunk_bytes=DEFAULT_CHUNK_BYTES, epoch=REMOVAL_EPOCH)
            for each in contents
            if totals[each] > 1
        ]
        for start in range(0, len(marks), FREED_AT_ONCE):
            some = marks[start : start + FREED_AT_ONCE]
            await all_of(*(cluster.chunks.truncate(each, MAX_FILE_BYTES) for each in some))

    left: dict[int, str] = {}
    remove = cluster.chunks.remove_from
    for step, at_home in (mark, True), (remove, False), (remove, True):
        for chain, counts in orphans.items():
            contents = [c for c in counts if (homes[c] == chain) == at_home and c not in left]
            try:
                await step(chain, contents)
            except RpcError as error:
                left |= dict.fromkeys(contents, str(error))
    return left
