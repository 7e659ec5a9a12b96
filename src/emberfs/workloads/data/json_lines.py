"""JSON Lines."""

import codecs
import json
from typing import Any

import numpy as np

from emberfs import File
from emberfs.workloads.data.errors import DatasetError, refuse_compressed, truncated
from emberfs.workloads.data.index import MAX_SAMPLE_BYTES, Spans
from emberfs.workloads.data.indexed import IndexedDataset
from emberfs.workloads.data.indexing import oversized
from emberfs.workloads.data.shards import Shard

_BLOCK_BYTES = 4 << 20
_BOM = codecs.BOM_UTF8


class JsonLinesDataset(IndexedDataset):
    """A sample is the value on a line that is not blank."""

    _KIND = "lines"
    _SUFFIX = r"\.jsonl|\.ndjson|\.jsonlines"

    def _scan(self, file: File, shard: Shard) -> Spans:
        _refuse_other_formats(shard.name, file.pread(16, 0))
        parts, offset, rest = [], 0, b""
        while block := file.read(max(_BLOCK_BYTES, len(rest))):
            block = rest + block
            whole_bytes = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
            parts.append(_lines(block, offset))
            offset, rest = offset + whole_bytes, block[whole_bytes:]
            if len(rest) > MAX_SAMPLE_BYTES:
                raise oversized(shard.name, offset)
        parts.append(unended := _lines(rest + b"\n", offset))
        spans = Spans(*map(np.concatenate, zip(*parts, strict=True)))
        # The first line shows a file of another kind, and the last one a file that was cut.
        for line in sorted({0, len(spans.offsets) - 1}) if len(spans.offsets) else ():
            start = int(spans.offsets[line])
            try:
                self._decode(file.pread(int(spans.lengths[line]), start), shard.name, start)
            except DatasetError as error:
                if start in unended.offsets and _is_cut(rest):
                    what = "it ends within the JSON of the line"
                    raise truncated(shard.name, start, what) from error
                raise
        return spans

    def _decode(self, data: bytes, name: str, offset: int) -> Any:
        try:
            return json.loads(data.decode())
        except UnicodeDecodeError as error:
            fault, remedy = f"is not UTF-8 at offset {offset + error.start}", "save it as UTF-8"
        except (ValueError, RecursionError) as error:
            fault = f"has invalid JSON in the line at offset {offset} ({_reason(error)})"
            remedy = "put one whole value on each line"
            if data.lstrip().startswith(b"["):
                remedy += ", as `jq -c '.[]'` does for an array"
        raise DatasetError(f"{name!r} {fault}; {remedy}")


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.colno}"
    return str(error)


def _is_cut(line: bytes) -> bool:
    """As opposed to whole but in another encoding."""
    try:
        json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _refuse_other_formats(name: str, head: bytes) -> None:
    # zlib's magic number is also the start of some plain text, but never of JSON.
    refuse_compressed(name, head)
    if head.startswith(b"PAR1"):
        raise DatasetError(f"{name!r} is a Parquet file; convert it to JSON Lines")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or (
        0 in head[:2] and any(head[:4])
    ):
        raise DatasetError(f"{name!r} is in {json.detect_encoding(head).upper()}; save it as UTF-8")


def _lines(block: bytes, offset: int) -> Spans:
    """The lines that end within the block, less blank ones and byte order marks."""
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(codes <= ord("\r"))
    ends = ends[np.isin(codes[ends], list(b"\r\n"))]
    starts = np.concatenate([[0], ends + 1])[:-1]
    # Files that were joined with cat have marks further on too.
    for line in np.flatnonzero(np.isin(codes[starts], list(b" \t\f\v\x1a" + _BOM[:1]))).tolist():
        text = block[starts[line] : ends[line]]
        while text.startswith(_BOM):
            text = text[len(_BOM) :]
        starts[line] = ends[line] - len(text.lstrip(b" \t\f\v\x1a"))
    filled = starts < ends
    return Spans(starts[filled] + offset, (ends - starts)[filled])
