"""Measurements, for people and for scripts."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from emberfs.bench.workloads import Measurement

TITLES = {
    "write": "Sequential write, durable",
    "read": "Sequential read",
    "random": "Random 4 KiB reads",
    "small_create": "Small files: create, durable",
    "small_stat": "Small files: stat",
    "small_read": "Small files: read",
    "loader_4k": "Dataloader, shuffled 4 KiB samples",
    "loader_115k": "Dataloader, shuffled 115 kB samples",
    "checkpoint_save": "Checkpoint: save, durable",
    "checkpoint_load": "Checkpoint: load",
    "kv_put": "KV cache: put",
    "kv_sequential_first": "KV cache: a first sequential read, for scale",
    "kv_sequential": "KV cache: a warm sequential read, for scale",
    "kv_get_first": "KV cache: first get, during eviction",
    "kv_get": "KV cache: warm get, during eviction",
    "kv_removals": "KV cache: removals",
    "sort": "GraySort",
}


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def as_rows(results: Sequence[Measurement]) -> list[list[str]]:
    rows = [[TITLES[each.name], _rounded(each.rate), each.unit, each.method] for each in results]
    return [["WORKLOAD", "RATE", "UNIT", "METHOD"], *rows]


def as_json(target: str, size_bytes: int, results: Sequence[Measurement]) -> str:
    report = {"target": target, "size_bytes": size_bytes, "results": list(map(asdict, results))}
    return json.dumps(report, indent=2)
