"""The StorageReader: each rank reads just the parts that it holds, from whichever files."""

import errno
import io
import posixpath
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import StorageReader

from emberfs import Client, File
from emberfs.workloads.checkpoint.boxes import Box
from emberfs.workloads.checkpoint.checks import CheckpointError, Path, checked_client, checked_path
from emberfs.workloads.checkpoint.fetching import Fetcher, Shard, naming
from emberfs.workloads.checkpoint.index import INDEX_NAME, TORCH_INDEX_NAME, Place, decode
from emberfs.workloads.checkpoint.tensors import Tensor, Ties, check_dense
from emberfs.workloads.checkpoint.workers import Workers

READS_IN_FLIGHT = 4
UNCOMMITTED_BYTES = 512 << 20
"""A planner may hand out a temporary for each item, and free it only when that is committed."""
OBJECTS_PER_BATCH = 256


class CheckpointReader(StorageReader):
    """For torch.distributed.checkpoint's `load`, of what a CheckpointWriter saved."""

    def __init__(self, fs: Client, path: Path, *, convert_dtypes: bool = False) -> None:
        self._fs = checked_client(fs)
        self._path = checked_path(path)
        self._convert_dtypes = convert_dtypes
        self._items: dict[str, Any] = {}
        self._places: dict[Any, Place] = {}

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

    def read_metadata(self) -> Any:
        path = posixpath.join(self._path, INDEX_NAME)
        try:
            return decode(self._fs.read_files([path])[0], path)
        except FileNotFoundError:
            message = f"no {INDEX_NAME}; check the path, and that CheckpointWriter finished there"
            if self._fs.exists(posixpath.join(self._path, TORCH_INDEX_NAME)):
                message = "this is in torch's own format; load it by its ember:// URL or the mount"
            raise FileNotFoundError(errno.ENOENT, message, self._path) from None

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._items, self._places = metadata.state_dict_metadata, metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        with ExitStack() as stack:
            # All first: an open file stays readable if the checkpoint is pruned meanwhile.
            files = self._open_files(plan.items, stack)
            for first in range(0, len(objects), OBJECTS_PER_BATCH):
                self._read_objects(objects[first : first + OBJECTS_PER_BATCH], files, planner)
            with Workers(READS_IN_FLIGHT) as workers:
                self._read_tensors(tensors, files, planner, Fetcher(self._fs, workers))
        future = torch.futures.Future()
        future.set_result(None)
        return future

    def _open_files(self, items: list[Any], stack: ExitStack) -> dict[str, File]:
        files: dict[str, File] = {}
        sizes: dict[str, int] = {}
        for item in items:
            name, place = item.storage_index.fqn, self._places[item.storage_index]
            path = posixpath.join(self._path, place.file)
            if place.file not in files:
                with naming([name]):
                    files[place.file] = stack.enter_context(self._fs.open(path, "rb"))
                    sizes[place.file] = files[place.file].stat().st_size
            if (end := place.offset + place.size_bytes) > sizes[place.file]:
                raise CheckpointError(
                    f"{name!r} ends at byte {end}, but {path!r} is cut off at "
                    f"{sizes[place.file]}; load another checkpoint"
                )
        return files

    def _read_objects(self, items: list[Any], files: dict[str, File], planner: Any) -> None:
        places = [self._places[item.storage_index] for item in items]
        with naming([item.storage_index.fqn for item in items]):
            contents = self._fs.read_ranges(
                [files[place.file] for place in places],
                [place.offset for place in places],
                [place.size_bytes for place in places],
            )
        for item, content in zip(items, contents, strict=True):
            name = item.dest_index.fqn
            if isinstance(getattr(planner, "state_dict", {}).get(name), torch.Tensor):
                raise CheckpointError(f"{name!r} was not saved as a tensor; do not load it as one")
            with naming([name]):
                planner.load_bytes(item, io.BytesIO(content))

    def _read_tensors(
        self, items: list[Any], files: dict[str, File], planner: Any, fetcher: Fetcher
    ) -> None:
        sources: Ties[tuple[Place, Box]] = Ties()
        uncommitted: list[tuple[Any, Tensor]] = []
        uncommitted_bytes = 0

        def commit() -> None:
            fetcher.drain()
            for item, target in uncommitted:
                # Autograd has not seen the memory change, and would trust what it saved of it.
                torch.autograd.graph.increment_version(target)
                planner.commit_tensor(item, target)
            uncommitted.clear()

        for item in items:
            place = self._places[item.storage_index]
            shard = self._shard(item.storage_index, files[place.file], place)
            wanted = Box(tuple(item.storage_offsets), tuple(item.lengths))
            target = planner.resolve_tensor(item).detach()
            self._check_fit(shard, wanted, target)
            if (earlier := sources.get(target)) != (place, wanted):
                if earlier:  # Tied here but not when saved: the last one wins, whole.
                    fetcher.drain()
                sources.set(target, (place, wanted))
                fetcher.add(shard, wanted, target)
            uncommitted.append((item, target))
            uncommitted_bytes += target.nbytes
            if uncommitted_bytes >= UNCOMMITTED_BYTES:
                commit()
                uncommitted_bytes = 0
        commit()

    def _shard(self, index: Any, file: File, place: Place) -> Shard:
        tensor = self._items[index.fqn]
        hinted = tensor.chunks[index.index :][:1] if index.index is not None else []
        candidates = (each for some in (hinted, tensor.chunks) for each in some)
        sizes = next(each.sizes for each in candidates if each.offsets == index.offset)
        return Shard(index.fqn, file, place.offset, tuple(sizes), tensor.properties.dtype)

    def _check_fit(self, shard: Shard, wanted: Box, target: Tensor) -> None:
        check_dense(shard.name, target)
        if target.dtype != shard.dtype and not self._convert_dtypes:
            raise CheckpointError(
                f"{shard.name!r} was saved as {shard.dtype}, but is now {target.dtype}; "
                "pass convert_dtypes=True to convert it"
            )
        if target.shape != wanted.sizes or wanted.overlap(Box.whole(shard.shape)) != wanted:
            raise CheckpointError(
                f"{shard.name!r} is planned as {wanted} of a shard of {list(shard.shape)}, "
                f"into a tensor of {list(target.shape)}; mend the plan"
            )
