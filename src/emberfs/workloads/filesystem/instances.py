"""What keeps fsspec's instance cache from handing out another's cluster or identity."""

import hashlib
import os
from typing import Any
from weakref import WeakValueDictionary

from fsspec import AbstractFileSystem

import emberfs
from emberfs import Client

# fsspec makes an instance for each thread. They need not each have a session.
clients: WeakValueDictionary[str, Client] = WeakValueDictionary()


def shared_client(cluster: str | None, token: str | None, timeout_seconds: float) -> Client:
    key = _digest(cluster, token, timeout_seconds)
    client = clients.get(key)
    if client is None:
        client = clients[key] = emberfs.connect(cluster, token=token, timeout=timeout_seconds)
    return client


def _digest(*options: object) -> str:
    """Of the options, and of the environment that fills in those left out."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith("EMBERFS_"))
    return hashlib.sha256(ascii((options, environment)).encode()).hexdigest()


class Instances(type(AbstractFileSystem)):  # type: ignore[misc]
    @property
    def _environment(cls) -> str:
        return _digest()

    def __call__(cls, client: Client | None = None, **options: Any) -> Any:
        if client is None:
            return super().__call__(**options)
        # The cache tells arguments apart by their repr, which two users' clients have in common.
        made = super().__call__(client, **options | {"skip_instance_cache": True})
        made._fs_token_ = _digest(os.getpid(), id(client))
        return made
