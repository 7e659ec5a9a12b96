import uuid
from contextlib import ExitStack

import pytest

from emberfs.workloads.kvcache import KVCache


@pytest.fixture
def fs(cluster):
    with cluster.connect() as client:
        yield client


@pytest.fixture
def path():
    return f"/kv caché {uuid.uuid4().hex}"


@pytest.fixture
def open_cache(fs, path):
    """No background eviction, and no misses from a busy machine, unless a test asks."""
    with ExitStack() as stack:

        def open_cache(client=fs, **options):
            options = {"timeout": 60, "evict": False, **options}
            return stack.enter_context(KVCache(client, path, **options))

        yield open_cache


@pytest.fixture
def cache(open_cache):
    return open_cache(capacity_bytes=1 << 30)
