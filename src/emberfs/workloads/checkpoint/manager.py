"""The numbered checkpoints of one job."""

import errno
import operator
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from emberfs import Client
from emberfs.workloads.checkpoint.checks import (
    CheckpointError,
    Path,
    checked_client,
    checked_path,
    checked_step,
    require_torch,
)
from emberfs.workloads.checkpoint.ranks import Ranks
from emberfs.workloads.checkpoint.store import MARKER, Attempt, Published, Store, log

T = TypeVar("T")


@dataclass
class _Save:
    path: str
    """Where it is written, and afterwards where it was published."""


class CheckpointManager:
    """Saves checkpoints under `path`, each whole or not at all, and keeps the last `keep`.

    Once torch.distributed is initialized, all ranks must make the same calls in the same order,
    unless `distributed` is false. Every call first waits for a background save.
    """

    def __init__(
        self,
        fs: Client,
        path: Path,
        *,
        keep: int | None = None,
        process_group: Any = None,
        distributed: bool = True,
    ) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"cannot keep {keep} checkpoints; give 1 or more, or None for all")
        if process_group is not None and not distributed:
            raise ValueError("distributed=False takes no process_group; give one or the other")
        self._fs = checked_client(fs)
        self._root = checked_path(path)
        self._store = Store(fs, self._root)
        self._keep = keep
        self._whole_job = distributed and process_group is None
        self._ranks = Ranks(process_group)
        self._background: Future[str] | None = None

    def save(self, step: int, state: dict[str, Any]) -> str:
        """Saves with torch.distributed.checkpoint, durably. Returns the checkpoint's directory."""
        require_torch("CheckpointManager.save")
        self._settle()
        return self._save(self._agreed(step), state)

    def async_save(self, step: int, state: dict[str, Any]) -> Future[str]:
        """Copies the state to host memory, and goes on as `save` in a thread.

        A failure is raised by the future, and also by the manager's next call.
        """
        require_torch("CheckpointManager.async_save")
        from emberfs.workloads.checkpoint.state import snapshot

        self._settle()
        step = self._agreed(step)
        with self._ranks.together():
            copy = snapshot(state)

        def save() -> str:
            try:
                return self._save(step, copy)
            finally:
                copy.clear()  # Before the next snapshot can begin.

        self._background = _in_background(save, step)
        return self._background

    @contextmanager
    def saving(self, step: int) -> Iterator[str]:
        """Yields a new directory, which is published if the block ends well on all ranks.

        The client's files in it must have been closed by then, and without an error.
        """
        self._settle()
        with self._attempt(self._agreed(step)) as save:
            yield save.path
            # A forgotten file must not be published, and the last good checkpoint pruned for it.
            for name in map(os.fsdecode, self._fs.unsaved_files()):
                *folders, base = name.split("/")
                if posixpath.basename(save.path) in folders and base != MARKER:
                    raise CheckpointError(
                        f"step {step} was not saved: {base!r} is still open, "
                        "or could not be written; open it in a `with` block"
                    )

    def load(
        self,
        state: dict[str, Any],
        step: int | None = None,
        *,
        strict: bool = True,
        convert_dtypes: bool = False,
    ) -> int | None:
        """Loads `step`, or the latest, into `state`. Returns the step, or None if there is none.

        Under each key of `state`, the items must be those of the checkpoint, if `strict`.
        """
        require_torch("CheckpointManager.load")
        from emberfs.workloads.checkpoint.reader import CheckpointReader
        from emberfs.workloads.checkpoint.state import load_state

        self._settle()
        found = self._find(step)
        if found is None:
            return None
        reader = CheckpointReader(self._fs, found.path, convert_dtypes=convert_dtypes)
        load_state(reader, state, self._ranks, strict=strict)
        return found.step

    def latest(self) -> int | None:
        """The step that was saved last, which after a rollback is not the highest."""
        steps = self.steps()
        return steps[-1] if steps else None

    def steps(self) -> list[int]:
        """Those of the complete checkpoints, in the order in which they were saved."""
        self._settle()
        published = self._ranks.first(self._store.published)
        return list(dict.fromkeys(each.step for each in reversed(published)))[::-1]

    def directory(self, step: int | None = None) -> str:
        """That of `step`, or of the latest checkpoint."""
        self._settle()
        found = self._find(step)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "there is no checkpoint yet", self._root)
        return found.path

    def clear_abandoned(self) -> int:
        """Removes the attempts of dead writers, as every save does. Returns their number."""
        self._settle()
        return self._ranks.first(self._store.clear_abandoned)

    def wait(self) -> None:
        """Returns once the background save, if any, is published; or raises its failure."""
        if background := self._background:
            failure = background.exception()  # After Ctrl-C here, the save is still to be awaited.
            self._background = None
            if failure:
                raise failure

    def close(self) -> None:
        """Waits, and releases the process group that the manager made."""
        try:
            self.wait()
        finally:
            if self._whole_job and not self._background:
                ranks, self._ranks = self._ranks, Ranks()
                ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settle(self) -> None:
        self.wait()
        if self._whole_job and self._ranks.group is None:
            self._ranks = Ranks.of_job()

    def _agreed(self, step: int) -> int:
        return self._same(lambda: checked_step(step))

    def _same(self, step: Callable[[], T]) -> T:
        steps = list(dict.fromkeys(self._ranks.each(step)))
        if len(steps) > 1:
            raise ValueError(f"the ranks name the steps {steps}; give all the same")
        return steps[0]

    def _find(self, step: int | None) -> Published | None:
        step = self._same(lambda: None if step is None else checked_step(step))
        published = self._ranks.first(self._store.published)
        if step is None:
            return published[-1] if published else None
        for each in reversed(published):
            if each.step == step:
                return each
        message = f"there is no checkpoint of step {step}; steps() lists those that exist"
        raise FileNotFoundError(errno.ENOENT, message, self._root)

    def _save(self, step: int, state: dict[str, Any]) -> str:
        from emberfs.workloads.checkpoint.state import save_state
        from emberfs.workloads.checkpoint.writer import CheckpointWriter

        with self._attempt(step) as save:
            save_state(CheckpointWriter(self._fs, save.path), state, self._ranks)
        return save.path

    @contextmanager
    def _attempt(self, step: int) -> Iterator[_Save]:
        held: list[Attempt] = []  # On rank 0, which alone can publish, and so holds the lock.

        def begin() -> str:
            held.append(self._store.begin())
            return held[0].path

        def publish() -> str:
            path = self._store.publish(held[0], step, self._keep)
            held.clear()
            return path

        try:
            save = _Save(self._ranks.first(begin))
            with self._ranks.together():
                yield save
            save.path = self._ranks.first(publish)
        finally:
            for attempt in held:
                self._store.discard(attempt)


def _in_background(save: Callable[[], str], step: int) -> Future[str]:
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()  # Cancelling on one rank would leave the others waiting.

    def run() -> None:
        try:
            path = save()
        except BaseException as error:
            # The program may end without another call.
            log.error("the background save of step %d failed: %s", step, error)
            future.set_exception(error)
        else:
            future.set_result(path)

    threading.Thread(target=run, name="emberfs-checkpoint", daemon=False).start()
    return future
