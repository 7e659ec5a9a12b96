"""TFRecord files."""

import struct
from array import array

import numpy as np

from emberfs import File
from emberfs.crc import crc32c
from emberfs.workloads.data.errors import DatasetError, refuse_compressed, truncated
from emberfs.workloads.data.index import Spans
from emberfs.workloads.data.indexed import IndexedDataset
from emberfs.workloads.data.shards import Shard
from emberfs.workloads.data.window import Window

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class TFRecordDataset(IndexedDataset):
    """A sample is a record's bytes, once its checksum has been verified."""

    _KIND = "tfrecord"
    _SUFFIX = r"\.tfrec(ords?)?|-\d+-of-\d+"

    def _scan(self, file: File, shard: Shard) -> Spans:
        offsets, lengths, offset = array("q"), array("q"), 0
        window = Window(file)
        while offset < shard.size_bytes:
            header = window.read(offset, _HEADER.size)
            if len(header) < _HEADER.size:
                raise truncated(shard.name, offset, "it ends within the record")
            length, checksum = _HEADER.unpack(header)
            if checksum != _masked_checksum(header[:8]):
                if not offset:
                    refuse_compressed(shard.name, header)
                raise DatasetError(
                    f"{shard.name!r} has no valid record header at offset {offset}; "
                    "check that it is a TFRecord file, or copy it again"
                )
            end = offset + _HEADER.size + length + _CHECKSUM_BYTES
            if end > shard.size_bytes:
                raise truncated(shard.name, offset, "it ends within the record")
            offsets.append(offset + _HEADER.size)
            lengths.append(length + _CHECKSUM_BYTES)
            offset = end
        return Spans(np.array(offsets, np.int64), np.array(lengths, np.int64))

    def _decode(self, data: bytes, name: str, offset: int) -> bytes:
        record = data[:-_CHECKSUM_BYTES]
        if _masked_checksum(record) != int.from_bytes(data[-_CHECKSUM_BYTES:], "little"):
            raise DatasetError(
                f"{name!r} has a wrong checksum in the record at offset {offset - _HEADER.size}; "
                "copy the file again"
            )
        return record


def _masked_checksum(data: bytes) -> int:
    checksum = crc32c(data)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF
