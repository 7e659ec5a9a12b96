"""Map-style datasets over files as they are, and a resumable shuffle. None of it needs PyTorch."""

from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.folder import FolderDataset
from emberfs.workloads.data.json_lines import JsonLinesDataset
from emberfs.workloads.data.sampler import ShuffleSampler
from emberfs.workloads.data.tar import TarDataset
from emberfs.workloads.data.tfrecord import TFRecordDataset
from emberfs.workloads.data.tokens import TokenDataset

__all__ = [
    "DatasetError",
    "FolderDataset",
    "JsonLinesDataset",
    "ShuffleSampler",
    "TFRecordDataset",
    "TarDataset",
    "TokenDataset",
]
