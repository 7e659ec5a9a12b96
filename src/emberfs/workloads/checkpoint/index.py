"""The file that says what a checkpoint holds, and where. It is JSON, and no class of torch."""

import json
import operator
import sys
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from emberfs.workloads.checkpoint.checks import CheckpointError, check_version

VERSION = 1
INDEX_NAME = "checkpoint.json"
TORCH_INDEX_NAME = ".metadata"


@dataclass(frozen=True)
class Place:
    file: str
    offset: int
    size_bytes: int


def encode(metadata: Any, places: dict[Any, Place]) -> bytes:
    items: dict[str, Any] = {}
    for name, item in metadata.state_dict_metadata.items():
        if isinstance(item, BytesStorageMetadata):
            items[name] = vars(places[MetadataIndex(name)])
            continue
        if not _is_covered(item):
            raise CheckpointError(
                f"some shards of {name!r} were not saved; save from all the ranks that hold it"
            )
        items[name] = {
            "dtype": str(item.properties.dtype).removeprefix("torch."),
            "shape": list(item.size),
            "requires_grad": item.properties.requires_grad,
            "shards": [
                {"starts": list(shard.offsets), "sizes": list(shard.sizes)}
                | vars(places[MetadataIndex(name, shard.offsets)])
                for shard in item.chunks
            ],
        }
    header = {"version": VERSION, "byte_order": sys.byteorder}
    return json.dumps(header | {"items": items, "planner": _tagged(metadata.planner_data)}).encode()


def decode(data: bytes, path: str) -> Any:
    """torch's Metadata, whose storage_data maps each MetadataIndex to its Place."""
    where = "its outline"
    try:
        document = json.loads(data)
        check_version(document, VERSION, path)
        if document["byte_order"] != sys.byteorder:
            raise CheckpointError(f"{path!r} has another byte order; load it on a like machine")
        items: dict[str, Any] = {}
        places: dict[Any, Place] = {}
        planner_data = _untagged(document["planner"])
        for name, item in document["items"].items():
            where = f"the entry of {name!r}"
            if "dtype" in item:
                items[name] = _decode_tensor(name, item, places)
            else:
                items[name], places[MetadataIndex(name)] = BytesStorageMetadata(), _place(item)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path!r} is damaged in {where}; load another checkpoint") from error
    return Metadata(items, planner_data=planner_data, storage_data=places)


def _decode_tensor(name: str, item: Any, places: dict[Any, Place]) -> Any:
    dtype = getattr(torch, item["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"{name!r} is of {item['dtype']}, which this torch lacks; upgrade it")
    shape, shards = _size(item["shape"]), []
    for entry in item["shards"]:
        starts, sizes, place = _size(entry["starts"]), _size(entry["sizes"]), _place(entry)
        bounds = zip(starts, sizes, shape, strict=True)
        outside = any(start + size > end for start, size, end in bounds)
        if (outside and prod(sizes)) or place.size_bytes != prod(sizes) * dtype.itemsize:
            raise ValueError("a shard does not fit")
        shards.append(ChunkStorageMetadata(starts, sizes))
        places[MetadataIndex(name, starts)] = place
    properties = TensorProperties(dtype, requires_grad=item["requires_grad"])
    tensor = TensorStorageMetadata(properties, shape, shards)
    if not _is_covered(tensor):
        raise ValueError("a shard is missing")
    return tensor


def _is_covered(tensor: Any) -> bool:
    """torch would load the shards that exist, and leave the rest of the tensor as it was."""
    return bool(sum(prod(shard.sizes) for shard in tensor.chunks) == prod(tensor.size))


def _place(entry: Any) -> Place:
    if "/" in entry["file"] or not isinstance(entry["file"], str):
        raise ValueError("a file is outside the checkpoint")
    return Place(entry["file"], *_size([entry["offset"], entry["size_bytes"]]))


def _size(numbers: Any) -> Any:
    if not all(0 <= operator.index(number) < 2**63 for number in numbers):
        raise ValueError("a number is out of range")
    return torch.Size(numbers)


def _tagged(value: Any) -> Any:
    """Plain JSON would turn tuples into lists, and all keys into strings."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_tagged, value))}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(each)] for key, each in value.items()]}
    raise CheckpointError(
        f"the planner's data holds a {type(value).__name__}; "
        "use only dicts, lists, tuples, strings and numbers there"
    )


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_untagged, value))
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(map(_untagged, value["tuple"]))
    return {_untagged(key): _untagged(each) for key, each in value["dict"]}
