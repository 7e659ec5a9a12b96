"""What names a block. Frozen: another encoding needs another format version."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from hashlib import sha256
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]

MAX_BLOCK_BYTES = 1 << 30
_RANGES = {"block_tokens": (1, 1 << 20), "block_bytes": (1, MAX_BLOCK_BYTES), "rank": (0, 1 << 32)}
_TEXTS = ("model", "dtype", "layout", "salt")


@dataclass(frozen=True, slots=True)
class Namespace:
    """All that decides a block's bytes besides its tokens. Two that differ share no block."""

    model: str
    _: KW_ONLY
    dtype: str
    layout: str
    block_tokens: int
    block_bytes: int
    rank: int = 0
    salt: str = ""

    def __post_init__(self) -> None:
        for name in _TEXTS:
            if not isinstance(text := getattr(self, name), str):
                raise TypeError(f"{name} is a {type(text).__name__}; give a str")
            if not text and name != "salt":
                raise ValueError(f"{name} is empty; name it, so that others' blocks are not used")
        for name, (least, most) in _RANGES.items():
            if not hasattr(number := getattr(self, name), "__index__"):
                raise TypeError(f"{name} is a {type(number).__name__}; give an int")
            if not least <= number <= most:
                raise ValueError(f"{name} is {number}; give {least} to {most:,}")
            object.__setattr__(self, name, operator.index(number))

    def keys(self, tokens: Tokens) -> list[bytes]:
        """A key for each whole block. It depends on the block's tokens and all before them."""
        data, step = _encoded(tokens), 8 * self.block_tokens
        key, keys = self._root(), []
        for end in range(step, len(data) + 1, step):
            key = sha256(b"\x01" + key + data[end - step : end]).digest()
            keys.append(key)
        return keys

    def _root(self) -> bytes:
        digest = sha256(b"\x00emberfs kvcache 1")
        for name in (*_TEXTS, *_RANGES):
            field = str(getattr(self, name)).encode(errors="surrogatepass")
            digest.update(len(field).to_bytes(8, "little") + field)
        return digest.digest()


def _encoded(tokens: Tokens) -> bytes:
    source: Any = tokens
    array = np.asarray(source.cpu() if hasattr(source, "cpu") else source)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"the tokens have shape {array.shape} and type {array.dtype}; "
            "give one prompt as a flat sequence of integers"
        )
    if array.size and array.min() < 0:
        raise ValueError(f"token {array.argmin()} is negative; give the ids that the model reads")
    return array.astype("<u8").tobytes()
