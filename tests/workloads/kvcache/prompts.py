"""Prompts whose blocks can be checked anywhere."""

from emberfs.workloads.kvcache import Namespace

BLOCK_BYTES = 4096
SPACE = Namespace("model", dtype="bfloat16", layout="LKHTD", block_tokens=4, block_bytes=4096)


def prompt(number, blocks):
    return [number, *range(1, 4 * blocks)]


def data_of(tokens, space=SPACE):
    return b"".join(key * (space.block_bytes // 32) for key in space.keys(tokens))


def put(cache, tokens, space=SPACE, **options):
    """Returns the number of blocks that are cached."""
    return cache.put(space, tokens, data_of(tokens, space), **options) // 4


def get(cache, tokens, space=SPACE):
    """Returns the number of blocks that were found, having checked them."""
    expected = data_of(tokens, space)
    out = bytearray(len(expected))
    count = cache.get(space, tokens, out) // 4
    right = out[: count * space.block_bytes] == expected[: count * space.block_bytes]
    assert right, "the cache gave wrong bytes"
    return count


def block_path(path, tokens, depth, space=SPACE):
    return f"{path}/kvcache/blocks/{depth}-{space.keys(tokens)[depth].hex()}"


def stored_bytes(fs, path):
    return sum(entry.stat().st_size for entry in fs.scandir(f"{path}/kvcache/blocks"))
