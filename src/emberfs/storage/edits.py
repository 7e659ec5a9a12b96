"""Turns byte ranges into changes of whole blocks, so that only a chain's head ever merges."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emberfs.chunk import BLOCK_BYTES
from emberfs.net.rpc import Buffer
from emberfs.proto.storage_pb2 import Change
from emberfs.runtime.checksums import block_checksums
from emberfs.storage.engine import Step
from emberfs.storage.record import Record, Run, flatten, join_runs


class Piece(NamedTuple):
    offset: int
    length: int
    data: memoryview | None = None
    """None punches a hole."""
    checksums: bytes = b""


def partial_blocks(pieces: Sequence[Piece]) -> list[Run]:
    """Those whose old bytes are needed."""
    edges = {edge for p in pieces for edge in (p.offset, p.offset + p.length) if edge % BLOCK_BYTES}
    return [(block, 1) for block in sorted({edge // BLOCK_BYTES for edge in edges})]


def step_for(
    change: Change, before: Record, pieces: Sequence[Piece], old: Mapping[int, memoryview]
) -> Step:
    """Fills in the change's blocks. `old` has the partial blocks that are not holes."""
    if len(pieces) == 1:
        offset, length, whole, checksums = pieces[0]
        if whole is not None and not (offset | length) % BLOCK_BYTES:
            change.written.extend((offset // BLOCK_BYTES, length // BLOCK_BYTES))
            return Step(change, before, [whole], checksums)
    return _merged_step(change, before, pieces, old)


def _merged_step(
    change: Change, before: Record, pieces: Sequence[Piece], old: Mapping[int, memoryview]
) -> Step:
    merged: dict[int, bytearray] = {}
    written: list[tuple[Run, Buffer, bytes]] = []
    dropped: list[Run] = []

    def merge(piece: Piece, start: int, end: int) -> None:
        block, at = divmod(start, BLOCK_BYTES)
        if block not in merged:
            if piece.data is None and block not in old:
                return
            merged[block] = bytearray(old[block]) if block in old else bytearray(BLOCK_BYTES)
        source = slice(start - piece.offset, end - piece.offset)
        new = bytes(end - start) if piece.data is None else piece.data[source]
        merged[block][at : at + end - start] = new

    for piece in pieces:
        end = piece.offset + piece.length
        whole_start = min(-(-piece.offset // BLOCK_BYTES) * BLOCK_BYTES, end)
        whole_end = max(end // BLOCK_BYTES * BLOCK_BYTES, whole_start)
        if piece.offset < whole_start:
            merge(piece, piece.offset, whole_start)
        if whole_start < whole_end:
            run = whole_start // BLOCK_BYTES, (whole_end - whole_start) // BLOCK_BYTES
            if piece.data is None:
                dropped.append(run)
            else:
                skip = 4 * (piece.offset < whole_start)
                data = piece.data[whole_start - piece.offset : whole_end - piece.offset]
                written.append((run, data, piece.checksums[skip : skip + 4 * run[1]]))
        if whole_end < end:
            merge(piece, whole_end, end)

    written += [((block, 1), data, block_checksums(data)) for block, data in merged.items()]
    written.sort(key=lambda item: item[0])
    change.written.extend(flatten(join_runs(run for run, _, _ in written)))
    change.dropped.extend(flatten(dropped))
    return Step(change, before, [w[1] for w in written], b"".join([w[2] for w in written]))
