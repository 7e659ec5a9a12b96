"""The manager's use of torch.distributed.checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from emberfs.workloads.checkpoint.checks import CheckpointError
from emberfs.workloads.checkpoint.moments import Moments
from emberfs.workloads.checkpoint.outline import Outline
from emberfs.workloads.checkpoint.ranks import Ranks, describe_failure
from emberfs.workloads.checkpoint.reader import CheckpointReader
from emberfs.workloads.checkpoint.replicas import ComparingPlanner
from emberfs.workloads.checkpoint.tensors import check_dense
from emberfs.workloads.checkpoint.writer import CheckpointWriter


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    """A copy in host memory, which training cannot change."""
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options)
    try:
        plain = {key: _stageable(key, value) for key, value in _outline(state).plain.items()}
        copy: dict[str, Any] = stager.stage(plain)
        return copy
    finally:
        stager.close()


def save_state(writer: CheckpointWriter, state: dict[str, Any], ranks: Ranks) -> None:
    # torch calls state_dict() where a failure would leave the other ranks waiting.
    with ranks.together():
        plain = _outline(state).plain
    with _plain_errors(ranks):
        metadata = dcp.save(
            plain,
            storage_writer=writer,
            planner=None if ranks.group is None else ComparingPlanner(),
            process_group=ranks.group,
            no_dist=ranks.group is None,
        )
    if not metadata.state_dict_metadata:
        raise ValueError("the state is empty, so nothing was saved; pass what the job must restore")


def load_state(
    reader: CheckpointReader, state: dict[str, Any], ranks: Ranks, *, strict: bool
) -> None:
    with ranks.together():
        metadata = reader.read_metadata()  # torch would turn a failure into an AssertionError.
        outline = _outline(state, Moments(metadata))
    planner = _StrictPlanner() if strict else dcp.DefaultLoadPlanner(allow_partial_load=True)
    with _plain_errors(ranks):
        dcp.load(
            outline.plain,
            storage_reader=reader,
            planner=planner,
            process_group=ranks.group,
            no_dist=ranks.group is None,
        )
    with ranks.together():
        outline.restore(outline.plain)


class _StrictPlanner(dcp.DefaultLoadPlanner):
    """torch passes over what the state lacks, and a new optimizer lacks all of its moments."""

    def create_local_plan(self) -> Any:
        plan = super().create_local_plan()
        keys = {str(key) for key in self.original_state_dict}
        return replace(plan, planner_data=(keys, set(self.state_dict)))

    def create_global_plan(self, global_plan: list[Any]) -> Any:
        keys = set().union(*(plan.planner_data[0] for plan in global_plan))
        wanted = set().union(*(plan.planner_data[1] for plan in global_plan))
        paths = self.metadata.planner_data or {}
        for name in self.metadata.state_dict_metadata:
            if name not in wanted and name in paths and paths[name][0] in keys:
                raise CheckpointError(
                    f"the state has no place for the saved {name!r}; pass an optimizer itself, or "
                    "get_state_dict's result if that was saved; strict=False leaves the item out"
                )
        return super().create_global_plan(global_plan)


def _outline(state: dict[str, Any], moments: Moments | None = None) -> Outline:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"the state is a {type(state).__name__}; give a dict, as {{'model': model}}"
        )
    return Outline(state, moments)


def _stageable(name: str, value: Any) -> Any:
    """The stager copies a tensor's memory, and forgets that it is to be read conjugated."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        check_dense(name, value)
        return value.resolve_conj().resolve_neg()
    if isinstance(value, Mapping):
        return {key: _stageable(f"{name}.{key}", each) for key, each in value.items()}
    if type(value) is list and any(isinstance(each, torch.Tensor | dict | list) for each in value):
        return [_stageable(f"{name}.{index}", each) for index, each in enumerate(value)]
    return value


@contextmanager
def _plain_errors(ranks: Ranks) -> Iterator[None]:
    """torch's own is a page of tracebacks, which `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        if ranks.rank in error.failures:
            own = error.failures[ranks.rank][0]
            raise own from own.__cause__
        rank = min(error.failures)
        raise CheckpointError(describe_failure(rank, error.failures[rank][0])) from None
    except RuntimeError as error:
        if ranks.group is None:
            raise
        raise ranks.give_up() from error  # torch has wrapped all but the collectives' own.
