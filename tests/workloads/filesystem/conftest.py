"""Fixtures for code that finds its cluster in the environment, as fsspec's users do."""

import errno
from secrets import token_hex

import fsspec
import pytest

from emberfs.client.api import file as aio


@pytest.fixture
def ember(cluster, monkeypatch):
    for name in ("EMBERFS_CLUSTER", "EMBERFS_TOKEN", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, cluster.env[name])
    return fsspec.filesystem("ember")


@pytest.fixture
def folder(ember):
    ember.mkdir(path := f"/test-{token_hex(6)}")
    yield path
    ember.rm(path, recursive=True)


@pytest.fixture
def full_disks(monkeypatch):
    async def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(aio.File, "_write_at", refuse)
