"""GraySort: 100-byte records, sorted by their first 10 bytes, with all data on emberfs."""

from emberfs.workloads.graysort.checking import Summary, ValidationError, summarize, validate
from emberfs.workloads.graysort.generating import generate
from emberfs.workloads.graysort.records import KEY_BYTES, RECORD_BYTES
from emberfs.workloads.graysort.sorting import Report, sort

__all__ = [
    "KEY_BYTES",
    "RECORD_BYTES",
    "Report",
    "Summary",
    "ValidationError",
    "generate",
    "sort",
    "summarize",
    "validate",
]
