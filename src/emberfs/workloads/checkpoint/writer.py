"""The StorageWriter: each rank streams its tensors' memory into one file."""

import errno
import posixpath
from contextlib import suppress
from functools import partial
from secrets import token_hex
from typing import Any

import torch
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from emberfs import Client, File
from emberfs.workloads.checkpoint.boxes import Box
from emberfs.workloads.checkpoint.checks import CheckpointError, Path, checked_client, checked_path
from emberfs.workloads.checkpoint.index import INDEX_NAME, TORCH_INDEX_NAME, Place, encode
from emberfs.workloads.checkpoint.tensors import (
    PIECE_BYTES,
    Tensor,
    Ties,
    bytes_view,
    check_dense,
    copy_values,
    is_plain_memory,
)
from emberfs.workloads.checkpoint.workers import Workers

WRITES_IN_FLIGHT = 4
"""Of PIECE_BYTES, they fill the client's budget for unacknowledged writes."""
UNCOPIED_BYTES = 8 << 20
"""From this size on the client sends the caller's own memory, and so waits for the replicas."""


class CheckpointWriter(StorageWriter):
    """For torch.distributed.checkpoint's `save` and `async_save`. It never overwrites."""

    def __init__(self, fs: Client, path: Path) -> None:
        self._fs = checked_client(fs)
        self._path = checked_path(path)
        self._rank = 0

    @property
    def checkpoint_id(self) -> str:
        return self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        with suppress(TypeError, ValueError):
            return bool(checked_path(checkpoint_id))
        return False

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id is not None:
            self._path = checked_path(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "with use_collectives=False no rank knows that the others succeeded; leave it out"
            )
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self._fs.makedirs(self._path, exist_ok=True)
        if any(self._fs.lexists(self._join(name)) for name in (INDEX_NAME, TORCH_INDEX_NAME)):
            raise self._occupied()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        # A name of its own, so that two saves to one directory cannot mix.
        name = f"rank-{self._rank}-{token_hex(8)}.data"
        future = torch.futures.Future()
        try:
            future.set_result(self._write_file(name, plan.items, planner) if plan.items else [])
        except BaseException:
            with suppress(OSError):
                self._fs.remove(self._join(name))
            raise
        return future

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        places = {result.index: result.storage_data for rank in results for result in rank}
        index = encode(metadata, places)
        if missing := {place.file for place in places.values()} - set(self._fs.listdir(self._path)):
            raise CheckpointError(
                f"{self._path!r} lacks {min(missing)!r}; give all ranks the same cluster and path"
            )
        draft = self._join(f"{INDEX_NAME}.{token_hex(8)}")
        self._fs.write_files({draft: index})
        try:
            self._fs.rename(draft, self._join(INDEX_NAME), overwrite=False)
        except FileExistsError:
            for name in {draft, *(self._join(place.file) for place in places.values())}:
                self._fs.remove(name)
            raise self._occupied() from None

    def _write_file(self, name: str, items: list[Any], planner: Any) -> list[Any]:
        results = []
        chunk_bytes = self._fs.layout(self._path).chunk_bytes
        with self._fs.open(self._join(name), "xb") as file, Workers(WRITES_IN_FLIGHT) as workers:
            output = _Output(file, workers, min(chunk_bytes, PIECE_BYTES))
            for item in items:
                place = Place(name, *output.add(item, planner))
                results.append(WriteResult(item.index, place.size_bytes, place))
        return results

    def _join(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _occupied(self) -> OSError:
        message = "a checkpoint is already there; save to a new path, or use CheckpointManager"
        return FileExistsError(errno.EEXIST, message, self._path)


class _Output:
    def __init__(self, file: File, workers: Workers, chunk_bytes: int) -> None:
        self._file = file
        self._workers = workers
        self._chunk_bytes = chunk_bytes
        self._offsets: Ties[int] = Ties()

    def add(self, item: Any, planner: Any) -> tuple[int, int]:
        """Returns the item's offset and size."""
        name, offset = item.index.fqn, self._file.tell()
        try:
            data = planner.resolve_data(item)
        except Exception as error:
            raise CheckpointError(f"{name!r} cannot be saved: {error}") from error
        if item.type == WriteItemType.BYTE_IO:
            return offset, self._file.write(data.getvalue())
        check_dense(name, data)
        planned = item.tensor_data.properties.dtype, list(item.tensor_data.chunk.sizes)
        if (actual := (data.dtype, list(data.shape))) != planned:
            raise CheckpointError(f"{name!r} is {actual}, but planned as {planned}; mend the plan")
        if (earlier := self._offsets.get(data)) is not None:
            return earlier, data.nbytes
        self._offsets.set(data, offset)
        self._add_tensor(data.detach())
        return offset, data.nbytes

    def _add_tensor(self, tensor: Tensor) -> None:
        if is_plain_memory(tensor):
            return self._append(bytes_view(tensor))
        whole = Box.whole(tensor.shape)
        for slab in whole.slabs(PIECE_BYTES // tensor.element_size()):
            staged = torch.empty(slab.sizes, dtype=tensor.dtype, device="cpu")
            copy_values(staged, tensor[slab.within(whole)])
            self._append(bytes_view(staged))
        return None

    def _append(self, data: Tensor) -> None:
        """Whole chunks go uncopied, from threads. The ends join their neighbours' in one write."""
        offset = self._file.tell()
        start = -offset % self._chunk_bytes
        end = len(data) - (offset + len(data)) % self._chunk_bytes
        if end - start < UNCOPIED_BYTES:
            self._file.write(data)
            return
        self._file.write(data[:start])
        while start < end:
            stop = start + PIECE_BYTES if end - start >= PIECE_BYTES + UNCOPIED_BYTES else end
            self._workers.submit(partial(self._file.pwrite, data[start:stop], offset + start))
            start = stop
        self._file.seek(offset + end)
        self._file.write(data[end:])
