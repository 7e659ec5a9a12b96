"""Which extended attributes are kept, and how large they may be."""

PREFIX = b"user."

# These three are Linux's.
MAX_NAME_BYTES = 255
MAX_VALUE_BYTES = 64 << 10
MAX_LIST_BYTES = 64 << 10
"""A file's names, each with a NUL."""

MAX_TOTAL_BYTES = 1 << 20
"""A file's names and values."""
