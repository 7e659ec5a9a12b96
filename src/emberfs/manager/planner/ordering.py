"""The order of new chains, and of the disks in each."""

from collections import Counter

import numpy as np

from emberfs.manager.planner.table import Table
from emberfs.manager.planner.topology import Ints
from emberfs.manager.planner.work import Work

_LOOK_AHEAD = 128
_HEAD_PASSES = 4


def new_chains(table: Table) -> Work[list[tuple[int, ...]]]:
    """The table's new rows as disk ids, head first, in the order in which they get chain ids."""
    first, ids = len(table.given), table.topology.ids
    result = []
    for replicas in table.replica_counts():
        members = table.members[first:][table.replicas[first:] == replicas, :replicas]
        chains = yield from _interleave(table, members)
        heads = yield from _choose_heads(table, chains)
        for chain, head in zip(chains, heads, strict=True):
            start = chain.index(head)
            result.append(tuple(ids[disk] for disk in chain[start:] + chain[:start]))
            yield from table.pace.spend(3)
    return result


def _interleave(table: Table, members: Ints) -> Work[list[list[int]]]:
    """A file stripes over consecutive chains, so each next one is that whose disks rested most."""
    members, host = members.copy(), table.topology.host
    disk_used = np.full(table.topology.size, -len(members), np.float64)
    host_used = np.full(table.topology.hosts, -len(members), np.float64)
    chains = []
    for turn in range(len(members)):
        ahead = members[turn : turn + _LOOK_AHEAD]
        cost = 1 / (turn - disk_used[ahead]) + 0.1 / (turn - host_used[host[ahead]])
        best = cost.sum(axis=1).argmin()
        chain = ahead[best].copy()
        ahead[best] = ahead[0]
        disk_used[chain] = host_used[host[chain]] = turn
        chains.append(chain.tolist())
        yield from table.pace.spend(50)
    return chains


def _choose_heads(table: Table, chains: list[list[int]]) -> Work[list[int]]:
    """Each disk heads the same part of its chains, and by turns."""
    held: Counter[int] = Counter()
    for chain in chains:
        held.update(chain)
        yield from table.pace.spend(3)
    headed = dict.fromkeys(held, 0)
    heads: list[int] = []
    for _ in range(_HEAD_PASSES):
        last_turn = dict.fromkeys(held, -1)
        for turn, chain in enumerate(chains):
            if turn < len(heads):
                headed[heads[turn]] -= 1
            *_, head = min(((headed[d] + 0.5) / held[d], last_turn[d], d) for d in chain)
            heads[turn : turn + 1] = [head]
            headed[head] += 1
            last_turn[head] = turn
            yield from table.pace.spend(5)
    return heads
