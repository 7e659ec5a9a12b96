"""A global shuffle for any number of ranks.

An epoch is one order of all samples, dealt to the ranks in turn. Ranks that advance in step have
therefore used up a prefix of it, and that prefix's length is a state that suits any number of them.
"""

import operator
import os
import sys
from collections.abc import Mapping, Sized
from typing import Literal, Self

import numpy as np

from emberfs.workloads.data.permutation import MAX_SIZE, Permutation

STATE_VERSION = 1
_BLOCK_SAMPLES = 4096


class ShuffleSampler:
    """Yields this rank's indexes. Each pass is the next epoch, unless `set_epoch` chooses them.

    `remainder` is for the last samples of an epoch, when they are fewer than the ranks: "pad"
    repeats the first ones to fill the round, "drop" leaves them out, and "keep" lets the ranks'
    counts differ by one.
    """

    def __init__(
        self,
        dataset: Sized | int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Literal["pad", "drop", "keep"] = "pad",
    ) -> None:
        self._size = len(dataset) if isinstance(dataset, Sized) else operator.index(dataset)
        self._seed, self._shuffle, self._remainder = operator.index(seed), bool(shuffle), remainder
        self._assumes_alone = False
        if rank is None or world_size is None:
            found_rank, found_size = _place_in_job()
            self._assumes_alone = world_size is None and found_size == 1
            if rank is None and world_size == 1:
                rank = 0
            if rank is None and world_size not in (None, found_size):
                raise ValueError(
                    f"world_size={world_size}, but this process is one of {found_size}; "
                    "give rank too"
                )
            rank = found_rank if rank is None else rank
            world_size = found_size if world_size is None else world_size
        self.rank, self.world_size = operator.index(rank), operator.index(world_size)
        if not 0 <= self._size <= MAX_SIZE:
            raise ValueError(f"cannot sample from {self._size} samples; give 0 to 2**62")
        if not 0 <= rank < world_size:
            raise ValueError(f"there is no rank {rank} among {world_size}; count ranks from 0")
        if remainder not in ("pad", "drop", "keep"):
            raise ValueError(f"remainder={remainder!r} is unknown; give 'pad', 'drop' or 'keep'")
        self._advances = True
        # Where the next pass begins. A request is kept apart, since StatefulDataLoader loads a
        # state only once it is iterated, which is after the caller's `set_epoch`.
        self._upcoming = 0, 0
        self._requested_epoch: int | None = None
        self._current: _Pass | None = None

    @property
    def epoch(self) -> int:
        """That of the pass under way, or else of the next."""
        return self.state_dict()["epoch"]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the passes from now on. A loaded place in that epoch is kept."""
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"there is no epoch {epoch}; count epochs from 0")
        self._requested_epoch, self._advances, self._current = epoch, False, None

    def __len__(self) -> int:
        """This rank's share of a whole epoch, also when a pass resumes within one."""
        return self._share(0)

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """The place after the indexes yielded so far, or after `consumed` of this pass's."""
        current = self._current
        if current and consumed is not None:
            return current.state_after(consumed)
        if current and not (current.ended and self._advances):
            return current.state_dict()
        if consumed:
            raise ValueError(f"consumed={consumed}, but no pass has begun; count from its start")
        return self._state(*self._next_start())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next pass go on from there, whatever the number of ranks that saved it."""
        ours = self._state(0, 0)
        if state.get("version", 0) > STATE_VERSION:
            raise ValueError(
                f"the sampler's state has version {state['version']}, but this emberfs reads "
                f"{STATE_VERSION}; upgrade emberfs"
            )
        if missing := sorted(ours.keys() - state.keys()):
            raise ValueError(f"the state lacks {missing}; pass one that a ShuffleSampler saved")
        for key in ("samples", "seed", "shuffle"):
            if state[key] != ours[key]:
                raise ValueError(
                    f"the state was saved with {key}={state[key]}, but this sampler has "
                    f"{key}={ours[key]}; resume with the same data and arguments"
                )
        epoch, position = int(state["epoch"]), int(state["position"])
        if epoch < 0 or not 0 <= position <= self._size:
            raise ValueError(f"epoch {epoch} has no position {position}; pass a state as saved")
        self._upcoming, self._current = (epoch, position), None

    def _state(self, epoch: int, position: int) -> dict[str, int]:
        return {
            "version": STATE_VERSION,
            "samples": self._size,
            "seed": self._seed,
            "shuffle": int(self._shuffle),
            "epoch": epoch,
            "position": position,
        }

    def _next_start(self) -> tuple[int, int]:
        if self._requested_epoch is None or self._requested_epoch == self._upcoming[0]:
            return self._upcoming
        return self._requested_epoch, 0

    def _begin(self, begun: "_Pass") -> tuple[int, int]:
        if self._assumes_alone and (ranks := _place_in_job()[1]) > 1:
            raise RuntimeError(
                f"the sampler was made before the group of {ranks} ranks, so all would read the "
                "same; make it after init_process_group, or give rank and world_size"
            )
        epoch, position = self._next_start()
        loaded_epoch, loaded_position = self._upcoming
        if loaded_position and epoch < loaded_epoch:
            raise ValueError(
                f"the loaded state is in epoch {loaded_epoch}, but set_epoch({epoch}) was called; "
                "save your epoch with the state and resume from it, or do not call set_epoch"
            )
        self._upcoming = epoch + self._advances, 0
        self._requested_epoch, self._current = None, begun
        return epoch, position

    def _share(self, start: int) -> int:
        rounds, rest = divmod(self._size - start, self.world_size)
        served_ranks = {"pad": self.world_size if rest else 0, "drop": 0, "keep": rest}
        return rounds + (self.rank < served_ranks[self._remainder])


class _Pass:
    """Takes its epoch at first use: loaders also make iterators that they never use."""

    def __init__(self, sampler: ShuffleSampler) -> None:
        self.ended = False
        self._sampler = sampler
        self._start: tuple[int, int] | None = None
        self._computed = 0
        self._reversed_block: list[int] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if not self._reversed_block:
            self._compute_block()
        return self._reversed_block.pop()

    def state_dict(self) -> dict[str, int]:
        return self.state_after(self._computed - len(self._reversed_block))

    def state_after(self, consumed: int) -> dict[str, int]:
        sampler, yielded = self._sampler, self._computed - len(self._reversed_block)
        if not 0 <= (consumed := operator.index(consumed)) <= yielded:
            raise ValueError(
                f"consumed={consumed}, but this pass has yielded {yielded}; "
                "count this rank's samples since the pass began"
            )
        epoch, start = self._start or sampler._next_start()
        if self.ended and consumed == yielded:
            return sampler._state(epoch, sampler._size)
        return sampler._state(epoch, min(start + consumed * sampler.world_size, sampler._size))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._sampler.load_state_dict(state)
        # At once: a loader that had finished its epoch drops this pass unused, and wants the next.
        self._start = self._sampler._begin(self)
        self.ended, self._computed, self._reversed_block = False, 0, []

    def _compute_block(self) -> None:
        sampler = self._sampler
        self._start = epoch, start = self._start or sampler._begin(self)
        stop = min(self._computed + _BLOCK_SAMPLES, sampler._share(start))
        if stop == self._computed:
            self.ended = True
            raise StopIteration
        rounds = np.arange(self._computed, stop, dtype=np.int64)
        indexes = (start + sampler.rank + rounds * sampler.world_size) % sampler._size
        if sampler._shuffle:
            indexes = Permutation(sampler._size, sampler._seed, epoch).at(indexes)
        self._computed, self._reversed_block = stop, indexes[::-1].tolist()


def _place_in_job() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
