"""The choice of transport, from the environment."""

import os
from dataclasses import dataclass
from enum import StrEnum

from emberfs.errors import SetupError


class RdmaError(SetupError):
    """RDMA cannot be used here, or not with this peer."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class Mode(StrEnum):
    AUTO = "auto"
    TCP = "tcp"
    RDMA = "rdma"


@dataclass(frozen=True, slots=True)
class Settings:
    mode: Mode = Mode.AUTO
    device: str | None = None
    port: int | None = None
    gid_index: int | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        text = _variable("EMBERFS_TRANSPORT") or Mode.AUTO
        try:
            mode = Mode(text.lower())
        except ValueError:
            raise SetupError(
                f"{text!r} is not a transport; set EMBERFS_TRANSPORT to auto, tcp or rdma"
            ) from None
        port = _number("EMBERFS_RDMA_PORT", "a port's number", 1)
        gid_index = _number("EMBERFS_RDMA_GID", "an index into the port's GID table", 0)
        return cls(mode, _variable("EMBERFS_RDMA_DEVICE"), port, gid_index)


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _number(name: str, meaning: str, least: int) -> int | None:
    text = _variable(name)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 3 and least <= int(text) <= 255):
        raise SetupError(f"{name} is {text!r}; set it to {meaning}, {least} to 255, or unset it")
    return int(text)
