"""Tensors as bytes."""

from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import torch

from emberfs.workloads.checkpoint.checks import CheckpointError

T = TypeVar("T")
Tensor: TypeAlias = Any

PIECE_BYTES = 16 << 20
"""Of one call to the client, and so of one staging buffer."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        fault = "is on the meta device, and has no data; materialize it"
    elif tensor.is_quantized:
        fault = "is quantized; use its int_repr() and its scale"
    elif tensor.is_nested:
        fault = "is nested; use its unbind()"
    elif tensor.layout != torch.strided:
        fault = "is sparse; use its to_dense(), or its indices and values"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        fault = f"is a {type(tensor).__name__}, which has no plain memory; use the tensors within"
    else:
        return
    raise CheckpointError(f"{name!r} {fault}")


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether its memory, as it lies, is its stored form."""
    return bool(tensor.is_cpu and tensor.is_contiguous() and not _is_lazy(tensor))


def bytes_view(tensor: Tensor) -> Tensor:
    # reshape would keep the odd stride that a tensor of one element may have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_values(target: Tensor, source: Tensor) -> None:
    # torch cannot copy every dtype between all layouts, but it can copy integers.
    integer = _INTEGERS.get(source.element_size())
    if integer and target.dtype == source.dtype and not (_is_lazy(target) or _is_lazy(source)):
        target, source = target.view(integer), source.view(integer)
    target.copy_(source)


class Ties(Generic[T]):
    """A note for each distinct view of memory. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._notes: WeakKeyDictionary[Any, dict[tuple[Any, ...], T]] = WeakKeyDictionary()

    def get(self, tensor: Tensor) -> T | None:
        return self._notes.get(tensor.untyped_storage(), {}).get(_view_of(tensor))

    def set(self, tensor: Tensor, note: T) -> None:
        self._notes.setdefault(tensor.untyped_storage(), {})[_view_of(tensor)] = note


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _is_lazy(tensor: Tensor) -> bool:
    return bool(tensor.is_conj() or tensor.is_neg())
