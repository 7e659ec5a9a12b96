"""Checks of what a request to change chunks claims, before any of it is believed."""

from emberfs.chunk import BLOCK_BYTES, EPOCH_INDEX, KEY, MAX_CHUNK_BYTES, MAX_UPDATE_CHUNKS
from emberfs.errors import RpcError
from emberfs.proto.common_pb2 import Code
from emberfs.proto.storage_pb2 import ChunkWrite, ForwardRequest, WriteRequest
from emberfs.runtime.checksums import block_checksums
from emberfs.storage.edits import Piece
from emberfs.storage.record import VERSION, WRITER, pairs

MAX_SPANS = 1024
"""In one write."""
_TOO_MANY_SPANS = f"a write has at most {MAX_SPANS} spans"
_CHUNK_BLOCKS = MAX_CHUNK_BYTES // BLOCK_BYTES


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RpcError(Code.INVALID, rule)


def parse_writes(
    request: WriteRequest, payload: memoryview
) -> list[tuple[ChunkWrite, list[Piece]]]:
    require(0 < len(request.writes) <= MAX_UPDATE_CHUNKS, f"1 to {MAX_UPDATE_CHUNKS} writes")
    writes, checksums = [], []
    used = 0
    for write in request.writes:
        spans = write.spans[:]  # A slice is a list, which is much cheaper to go through.
        require(write.index != EPOCH_INDEX, "no chunk has this index")
        require(len(spans) <= MAX_SPANS, _TOO_MANY_SPANS)
        pieces, end = [], 0
        for span in spans:
            offset, length = span.offset, span.length
            require(end <= offset <= MAX_CHUNK_BYTES - length, "spans lie in order within a chunk")
            end = offset + length
            if length and span.zero:
                pieces.append(Piece(offset, length))
            elif length:
                data = payload[used : used + length]
                used += length
                checksums.append(block_checksums(data, offset))
                pieces.append(Piece(offset, length, data, checksums[-1]))
        writes.append((write, pieces))
    require(used == len(payload), "the payload is as long as the spans")
    _require_intact(b"".join(checksums) == request.checksums)
    return writes


def check_forward(request: ForwardRequest, payload: memoryview) -> None:
    update = request.update
    prefix = request.hop.chain.to_bytes(4)
    keys, blocks = set(), 0
    for change in update.changes:
        key, version, written = change.key, change.version, change.written[:]
        keys.add(key)
        require(len(key) == KEY.size and key[:4] == prefix, "keys are the chain's")
        require(len(version) in (0, VERSION.size), "a version has 16 bytes")
        require(len(change.writers) % WRITER.size == 0, "writers are whole")
        require(not written or (version and not change.lost), "only chunks have data")
        _check_runs(written, change.dropped[:])
        blocks += sum(written[1::2])
    require(len(keys) == len(update.changes), "an update changes each chunk once")
    sizes = len(payload), len(update.checksums)
    require(sizes == (blocks * BLOCK_BYTES, blocks * 4), "the payload is as long as the changes")
    # A resync passes on even a damaged block, which then stays recognisable as that.
    _require_intact(request.resync or block_checksums(payload) == update.checksums)


def _check_runs(written: list[int], dropped: list[int]) -> None:
    require(len(written) % 2 == len(dropped) % 2 == 0, "runs are pairs")
    end = 0
    for first, count in sorted(pairs(written + dropped)):
        fits = count and end <= first <= _CHUNK_BLOCKS - count
        require(fits, "runs lie apart within a chunk")
        end = first + count


def _require_intact(condition: bool) -> None:
    if not condition:
        raise RpcError(Code.UNAVAILABLE, "the data changed on its way to the replica")
