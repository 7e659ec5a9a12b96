import numpy as np
from numpy.typing import NDArray

def split(
    contents: NDArray[np.uint64],
    chains: NDArray[np.uint32],
    which: NDArray[np.int64] | None,
    offsets: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    """File ranges as RANGEs within chunks, and the position of each when packed back to back.

    A row of `contents` is id, epoch, chunk bytes, and the start and count of its `chains`.
    """

def turn(content: int, index: int, salt: int) -> int:
    """The number from which `choose` picks a chunk's replica."""

def choose(raw: NDArray[np.uint8], choices: NDArray[np.int32], salt: int) -> NDArray[np.int32]:
    """A target for each range, or -1. A chain's row in `choices` is a count, then its targets."""

def cuts(
    raw: NDArray[np.uint8],
    targets: NDArray[np.int32],
    most_ranges: int,
    most_bytes: int,
    alone_bytes: int,
) -> list[tuple[int, int, int]]:
    """Target, start and end of each request. A range of `alone_bytes` gets its own."""

def places(
    raw: bytes, out: memoryview, positions: NDArray[np.int64], least_mean_bytes: int
) -> list[memoryview] | None:
    """Each range's part of `out`, unless they are small."""

def accept(
    raw: bytes,
    outcomes: bytes,
    checksums: bytes,
    payload: memoryview,
    out: memoryview | None = None,
    positions: NDArray[np.int64] | None = None,
) -> bytearray:
    """Verifies a reply, copies its good ranges to `out`, and returns the corrected outcomes.

    Without a payload, the ranges are in `out` already.
    """

def measure(
    sizes: NDArray[np.int64],
    which: NDArray[np.int64] | None,
    offsets: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> tuple[int, int]:
    """The first range that is not within its file; or else -1, and the total length."""

def pieces(packed: memoryview, lengths: NDArray[np.int64]) -> list[bytes]:
    """Copies of the ranges that lie back to back in `packed`."""
