"""DCP takes what is not sharded to be the same on all ranks, and drops all copies but one."""

import zlib
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from emberfs.workloads.checkpoint.store import log
from emberfs.workloads.checkpoint.tensors import bytes_view, check_dense

_SAMPLED_VALUES = 64
_NAMES_SHOWN = 5


class ComparingPlanner(dcp.DefaultSavePlanner):
    """It only warns: a rank's own loss or batch statistics must not cost the job its checkpoint."""

    def create_local_plan(self) -> Any:
        samples = {name: _sample(name, value) for name, value in self.state_dict.items()}
        digests = {name: zlib.crc32(sample) for name, sample in samples.items() if sample}
        return replace(super().create_local_plan(), storage_data=digests)

    def create_global_plan(self, all_plans: list[Any]) -> Any:
        first: dict[str, int] = {}
        names = {
            name
            for plan in all_plans
            for name, digest in plan.storage_data.items()
            if first.setdefault(name, digest) != digest
        }
        if names:
            log.warning(
                "%d items differ between ranks, and only one rank's copy of each is saved: %s; "
                "to keep them all, give each rank a key of its own",
                len(names),
                ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN])),
            )
        return super().create_global_plan([replace(plan, storage_data=None) for plan in all_plans])


def _sample(name: str, value: Any) -> bytes:
    if value is None or isinstance(value, int | float | str | bytes | list | tuple):
        return ascii(value).encode()
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return b""
    check_dense(name, value)
    if not value.is_contiguous() or value.is_conj() or value.is_neg():
        return b""
    rows = bytes_view(value.detach()).view(-1, value.element_size())
    return bytes(rows[:: len(rows) // _SAMPLED_VALUES | 1].cpu().numpy().tobytes())
