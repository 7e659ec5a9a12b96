"""What is refused, wherever it turns up."""

import operator
import os
from importlib import import_module
from typing import Any, TypeAlias

from emberfs import Client

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

MAX_STEP = 2**63 - 1


class CheckpointError(Exception):
    """A checkpoint is damaged or does not fit the state, or another rank has failed."""


def require_torch(what: str) -> None:
    try:
        import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"{what} needs PyTorch; run `pip install torch`"
        raise ModuleNotFoundError(message, name="torch") from None


def checked_client(fs: Client) -> Client:
    if not isinstance(fs, Client):
        raise TypeError(
            f"the first argument is a {type(fs).__name__}; pass the client from emberfs.connect()"
        )
    return fs


def checked_path(path: Path) -> str:
    text = os.fsdecode(path)
    if not text or text.startswith("ember:/"):
        raise ValueError(f"{text!r} is not a path in the cluster; give one such as '/runs/first'")
    return text


def checked_step(step: int) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"the step is a {type(step).__name__}; give an integer") from None
    if not 0 <= number <= MAX_STEP:
        raise ValueError(f"the step {number} is out of range; give 0 to 2**63 - 1")
    return number


def check_version(document: Any, known: int, path: str) -> None:
    """Raises KeyError, TypeError or ValueError if the document has no proper version."""
    version = operator.index(document["version"])
    if version > known:
        raise CheckpointError(
            f"{path!r} has format {version}, and this emberfs reads up to {known}; upgrade emberfs"
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
