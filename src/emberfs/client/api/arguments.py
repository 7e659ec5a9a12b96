"""Paths, modes and buffers as `os` and `io` take them, and errors as they raise them."""

import errno
import io
import operator
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emberfs.client.batcher import MAX_PATH_BYTES
from emberfs.client.failures import failure
from emberfs.errors import SetupError
from emberfs.proto.meta_pb2 import Location

if TYPE_CHECKING:
    from typing_extensions import Buffer

Name: TypeAlias = str | bytes
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Data: TypeAlias = "Buffer | NDArray[Any]"

_NOT_CONTIGUOUS = "the buffer has gaps or is transposed; pass a C-contiguous one"
_PROCESS_STATUS = "/proc/self/status"
_PATH_ERRORS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ESTALE}
)
_MODE_FLAGS = {
    "r": 0,
    "w": os.O_CREAT | os.O_TRUNC,
    "x": os.O_CREAT | os.O_EXCL,
    "a": os.O_CREAT | os.O_APPEND,
}


class Naming:
    """Gives the OSErrors of a block their file names."""

    __slots__ = ("_other", "_path")

    def __init__(self, path: Path, other: Path | None = None) -> None:
        self._path = path
        self._other = other

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, OSError) and error.errno and not isinstance(error, SetupError):
            error.filename = os.fspath(self._path)
            if self._other is not None:
                error.filename2 = os.fspath(self._other)


def is_about_path(error: OSError) -> bool:
    """As opposed to the cluster: an outage, or a refused token, says nothing of what exists."""
    # Meta adds no text of its own to these, and a refused token has some.
    return error.errno in _PATH_ERRORS and error.strerror == os.strerror(error.errno)


def encoded(path: Path) -> bytes:
    raw = os.fsencode(path)
    if 0 in raw:
        raise ValueError("embedded null byte")
    # To meta, an empty path would name the root.
    if not raw:
        raise failure(errno.ENOENT)
    if len(raw) > MAX_PATH_BYTES:
        raise failure(errno.ENAMETOOLONG)
    return raw


def located(path: Path) -> Location:
    return Location(path=encoded(path))


def masked(mode: int) -> int:
    return operator.index(mode) & 0o7777 & ~_umask()


def _umask() -> int:
    # os.umask cannot read it without changing it under other threads, so that is the last resort,
    # for a sandbox whose /proc is absent or has fewer fields.
    with suppress(FileNotFoundError), io.FileIO(_PROCESS_STATUS) as status:
        if rest := status.read(256).partition(b"\nUmask:")[2]:
            return int(rest.split()[0], 8)
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


@dataclass(frozen=True, slots=True)
class Mode:
    """The mode string of `open`."""

    flags: int
    binary: bool
    readable: bool
    writable: bool
    appends: bool

    @classmethod
    def parse(cls, mode: str) -> "Mode":
        if not isinstance(mode, str):
            raise TypeError(f"the mode must be a str, not {type(mode).__name__}")
        kind = mode.replace("+", "", 1).replace("b" if "b" in mode else "t", "", 1)
        if kind not in _MODE_FLAGS:
            raise ValueError(f"invalid mode: {mode!r}; use r, w, x or a, with + and b or t")
        access = os.O_RDWR if "+" in mode else os.O_RDONLY if kind == "r" else os.O_WRONLY
        return cls(
            _MODE_FLAGS[kind] | access,
            binary="b" in mode,
            readable=access != os.O_WRONLY,
            writable=access != os.O_RDONLY,
            appends=kind == "a",
        )


def bytes_of(data: Data) -> memoryview:
    """The memory of a contiguous buffer, array or CPU tensor, whatever its shape and type."""
    if type(data) is bytes:
        return memoryview(data)
    source: Any = data
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
        source = _array_of_tensor(source)
    if isinstance(source, np.ndarray):
        if source.dtype.hasobject:
            raise TypeError("an array of Python objects has no bytes to read or write")
        if source.flags.c_contiguous:
            # Some types, such as datetime64, do not offer the buffer protocol themselves.
            source = np.asarray(source).reshape(-1).view(np.uint8)
    view = memoryview(source)
    if not view.c_contiguous:
        raise ValueError(_NOT_CONTIGUOUS)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def writable_bytes_of(out: Data) -> memoryview:
    view = bytes_of(out)
    if view.readonly:
        raise TypeError(f"cannot read into a read-only {type(out).__name__}; pass a writable one")
    return view


def _array_of_tensor(tensor: Any) -> NDArray[Any]:
    if not hasattr(tensor, "untyped_storage"):
        return np.from_dlpack(tensor)
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError("the tensor is not plain host memory; pass a dense CPU tensor")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own; pass a plain tensor")
    if not tensor.is_contiguous():
        raise ValueError(_NOT_CONTIGUOUS)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor's signs are lazy; pass its resolve_conj().resolve_neg()")
    # As bytes, since NumPy lacks types such as bfloat16. A lone element may have any stride.
    flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    # Through an alias, since numpy() would forbid the caller's tensor ever to be resized.
    array: NDArray[Any] = torch.from_dlpack(torch.to_dlpack(flat)).numpy()
    return array
