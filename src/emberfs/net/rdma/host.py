"""Whether a process uses RDMA at all."""

import logging
import time

from emberfs.net.rdma.device import Device, open_device
from emberfs.net.rdma.ports import device_names
from emberfs.net.rdma.settings import Mode, RdmaError, Settings
from emberfs.runtime import Runtime
from emberfs.runtime.tcp import TcpNetwork

log = logging.getLogger(__name__)

SEARCH_AGAIN_SECONDS = 10.0
"""A search reads thousands of files on a host with several cards, and blocks the loop."""


class Host:
    """Raises SetupError for a bad setting, and if RDMA is required but cannot be had."""

    def __init__(self, runtime: Runtime) -> None:
        # Any other network is simulated, and must behave alike on every machine.
        real = isinstance(runtime.network, TcpNetwork)
        self.settings = Settings.from_environment() if real else Settings(Mode.TCP)
        self.required = self.settings.mode == Mode.RDMA
        self._ruled_out: tuple[str, str] | None = None
        self._last_failure: tuple[str, str] | None = None
        self._search_at = 0.0
        self._reported: dict[str, str] = {}
        if self.required:
            self.device()
        elif self.settings.mode == Mode.TCP:
            self._ruled_out = "EMBERFS_TRANSPORT is tcp", "set it to auto on both ends"
        elif runtime.network.encrypted:
            self._ruled_out = "RDMA would bypass TLS", "accept that with EMBERFS_TRANSPORT=rdma"

    @property
    def worth_trying(self) -> bool:
        return self.required or (not self._ruled_out and bool(device_names()))

    def device(self) -> Device:
        """Opened on first use, which a manager or a meta server never makes. Raises RdmaError."""
        if self._ruled_out:
            raise RdmaError(*self._ruled_out)
        if self._last_failure and time.monotonic() < self._search_at:
            raise RdmaError(*self._last_failure)
        try:
            return open_device(self.settings)
        except RdmaError as error:
            self._last_failure = error.cause, error.remedy
            self._search_at = time.monotonic() + SEARCH_AGAIN_SECONDS
            raise

    def report(self, address: str, refusal: str) -> None:
        """Once, however often a chain's link tries again."""
        if self._reported.get(address) != refusal:
            self._reported[address] = refusal
            log.info("%s", refusal)
