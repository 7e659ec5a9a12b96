"""Holds back a service's work until its engine answers, and says so."""

import asyncio
import logging
import time

from emberfs.errors import RpcError
from emberfs.kv.interface import DEFAULT_TIMEOUT_SECONDS, Store
from emberfs.net.rpc import Handlers, Service

log = logging.getLogger(__name__)

WAITING = "waiting for the engine"
RESUMED = "the engine answers"

_FIRST_TRY_SECONDS = 2.0
_PAUSE_SECONDS = 0.1
_REMINDER_SECONDS = 30.0


class AfterEngine:
    def __init__(self, store: Store, service: Service) -> None:
        self._store = store
        self._service = service

    def handlers(self) -> Handlers:
        return self._service.handlers()

    async def run(self) -> None:
        await self._await_engine()
        await self._service.run()

    async def _await_engine(self) -> None:
        reported_at = None
        while True:
            seconds = _FIRST_TRY_SECONDS if reported_at is None else DEFAULT_TIMEOUT_SECONDS
            try:
                await self._store.transact(lambda kv: kv.get(b"#"), timeout_seconds=seconds)
                break
            except RpcError as error:
                if reported_at is None or time.monotonic() - reported_at >= _REMINDER_SECONDS:
                    log.warning("%s: %s", WAITING, error)
                    reported_at = time.monotonic()
            await asyncio.sleep(_PAUSE_SECONDS)
        if reported_at is not None:
            log.info(RESUMED)
