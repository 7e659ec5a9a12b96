"""The sizes of a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    """`files`, `data_bytes`, `clients` and `chunks` are those of the larger side."""

    parent: Path
    files: int
    data_bytes: int
    clients: int
    chunks: int
    nodes: tuple[int, ...]
    link_bits_per_second: int
    seconds: float
    rounds: int
    fill_seconds: float
    figures: Path
