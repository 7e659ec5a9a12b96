"""Map-style datasets over files as they are, and a resumable shuffle. None of it needs PyTorch."""

from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.sampler import ShuffleSampler
from emberfs.workloads.data.tokens import TokenDataset

__all__ = ["DatasetError", "ShuffleSampler", "TokenDataset"]
