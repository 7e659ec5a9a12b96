"""The processes that save together, and how they learn of each other's failures."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from emberfs.workloads.checkpoint.checks import CheckpointError

T = TypeVar("T")


class Ranks:
    """Those of a torch process group; or without one, this process alone."""

    def __init__(self, group: Any = None, *, owned: bool = False) -> None:
        self.group = group
        self.rank: int = 0 if group is None else _distributed().get_rank(group)
        self._owned = owned
        self._broken = False
        if self.rank < 0:
            raise ValueError("this rank is not in process_group; use the manager on its members")

    @classmethod
    def of_job(cls) -> "Ranks":
        distributed = _distributed()
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return cls()
        # On the job's own group, a background save's collectives would cross those of training.
        return cls(distributed.new_group(backend="gloo"), owned=True)

    def each(self, action: Callable[[], T]) -> list[T]:
        """Runs it here, and returns what every rank got. If one fails, all raise."""
        try:
            result = action()
        except BaseException as error:
            self._report(error)
            raise
        return self._results(result)

    def first(self, action: Callable[[], T]) -> T:
        """Runs it on rank 0, and gives all ranks the result or the failure."""
        results: list[Any] = self.each(action if self.rank == 0 else lambda: None)
        result: T = results[0]
        return result

    @contextmanager
    def together(self) -> Iterator[None]:
        """As `each`, for a block."""
        try:
            yield
        except BaseException as error:
            self._report(error)
            raise
        self._results(None)

    def give_up(self) -> CheckpointError:
        """After a failed collective the ranks are out of step, and another could wait for ever."""
        self._broken = True
        return CheckpointError("a rank has died or does not answer; restart the job to resume")

    def close(self) -> None:
        if self._owned and _distributed().is_initialized():
            _distributed().destroy_process_group(self.group)

    def _results(self, result: T) -> list[T]:
        outcomes = self._exchange(result, None)
        if failures := [failure for _, failure in outcomes if failure]:
            raise CheckpointError(failures[0])
        return [result for result, _ in outcomes]

    def _report(self, error: BaseException) -> None:
        try:
            self._exchange(None, describe_failure(self.rank, error))
        except CheckpointError as lost:
            error.add_note(str(lost))

    def _exchange(self, result: Any, failure: str | None) -> list[Any]:
        if self.group is None:
            return [(result, failure)]
        if self._broken:
            raise self.give_up()
        outcomes = [None] * _distributed().get_world_size(self.group)
        try:
            _distributed().all_gather_object(outcomes, (result, failure), group=self.group)
        except RuntimeError as error:
            raise self.give_up() from error
        return outcomes


def describe_failure(rank: int, error: BaseException) -> str:
    return f"rank {rank} failed: {type(error).__name__}: {error}"


def _distributed() -> Any:
    """A job that has not imported it has no ranks."""
    return sys.modules.get("torch.distributed")
