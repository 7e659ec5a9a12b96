"""A cluster-wide prefix cache for the keys and values of transformer inference.

The adapter for Hugging Face models is `emberfs.workloads.kvcache.transformers`.
"""

from emberfs.workloads.kvcache.cache import KVCache, Usage
from emberfs.workloads.kvcache.keys import Namespace

__all__ = ["KVCache", "Namespace", "Usage"]
