"""Runs a test on each metadata engine. Those with a server belong to `make test-engines`."""

import os
import secrets

import pytest

from tests.support.databases import (
    CLUSTER_FILE_VARIABLE,
    SERVER_VARIABLE,
    FoundationCluster,
    FoundationServer,
    PostgresServer,
)

NETWORKED = [pytest.param(each, marks=pytest.mark.engines) for each in ("postgresql", "fdb")]


@pytest.fixture(scope="session")
def postgresql_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def fdb_server():
    with FoundationServer() as server:
        yield server


@pytest.fixture
def prefix():
    return f"test-{secrets.token_hex(8)}"


@pytest.fixture(params=["embedded", *NETWORKED])
def engine_url(request, prefix):
    """Of an empty place."""
    if request.param == "embedded":
        yield "embedded"
        return
    if request.param == "fdb" and (cluster_file := os.environ.get(CLUSTER_FILE_VARIABLE)):
        database = FoundationCluster(cluster_file)
    elif request.param == "fdb" and not os.environ.get(SERVER_VARIABLE):
        pytest.skip(f"optional: set {CLUSTER_FILE_VARIABLE} or {SERVER_VARIABLE}")
    else:
        database = request.getfixturevalue(f"{request.param}_server")
    yield database.url(prefix)
    if isinstance(database, FoundationCluster):
        database.forget(prefix)


@pytest.fixture(params=NETWORKED)
def database(request):
    """A server that the test may pause or kill."""
    server = request.getfixturevalue(f"{request.param}_server")
    yield server
    server.revive()
