"""Engines' URLs, and what is said when one cannot be used. No server is needed."""

import socket
import sys
from types import SimpleNamespace

import pytest

from emberfs.cli.local.plan import Plan, resume_engine
from emberfs.cli.services.engine import choose_engine
from emberfs.errors import SetupError
from tests.cli.shell import one_line


def refusal(url):
    with pytest.raises(SetupError) as caught:
        choose_engine(url)
    return one_line(f"error: {caught.value}\n")


@pytest.fixture(autouse=True)
def without_libpq_variables(monkeypatch):
    for name in ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def fdb_url(tmp_path):
    (tmp_path / "fdb.cluster").write_text("# A comment\r\ntest:id@127.0.0.1:1\r\n")
    return f"fdb://{tmp_path}/fdb.cluster"


@pytest.mark.parametrize(
    ("url", "place"),
    [
        (" Postgres://me:secret@db/x\n", "db:5432/x"),
        ("postgresql://me@db:5432/x?password=secret&prefix=default", "db:5432/x"),
        ("postgresql://me:se%40cret@a:1,[::1]:2/x?prefix=b", "a:1,[::1]:2/x?prefix=b"),
        ("postgresql:///?user=me&host=db&sslmode=require", "db:5432/me"),
    ],
)
def test_a_database_is_named_without_its_password(url, place):
    engine = choose_engine(url)
    assert engine.place == f"postgresql://{place}"
    assert "cret" not in repr(engine)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:a@secret@db/x",
        "postgresql://me:1/secret@db/x",
        "postgresql://db?password=a@secret",
        "postgresql://me:secret/x",
        "postgresql://me:secret%zz@db/x",
        "postgresql://me:secret%ff@db/x",
        "postgresql://me:secret@db/x?colour=red",
        "postgresql://db/x?password=a&secret",
        "postgresql://me@db/x&password=secret",
        "postgresql://me@db;password=secret",
        "postgresql://me@db/x%3Fpassword%3Dsecret",
        "postgresql://me%3Asecret@db/x",
        "postgresql://me:secret@db/x?prefix=a/b",
        "postgresql://me:secret@db/x?prefix=",
        "postgresql://me:secret@db/x?prefix=a&prefix=b",
        "postgresql://me:secret@db/x\0",
        "password=secret host=db",
        "me:secret@db://x",
        "fdb://me:secret@db",
        "fdb:///fdb.cluster?password=secret",
    ],
)
def test_a_doubtful_url_is_refused_without_being_repeated(url):
    assert "secret" not in refusal(url)


def test_a_url_typed_without_its_flag_is_not_repeated(shell):
    done = shell.run("up", "c", "postgresql://me:secret@127.0.0.1:1/x")
    assert (done.returncode, "secret" in done.stderr) == (2, False)


def test_a_bad_cluster_file_is_named(tmp_path):
    assert f"{tmp_path}/absent (No such file" in refusal(f"fdb://{tmp_path}/absent")
    (tmp_path / "other").write_bytes(b"\xff127.0.0.1:4500")
    assert "is not a cluster file" in refusal(f"fdb://{tmp_path}/other")


def test_a_missing_extra_is_named(monkeypatch, fdb_url):
    monkeypatch.setitem(sys.modules, "fdb", None)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "emberfs[foundationdb]" in refusal(fdb_url)
    assert "emberfs[postgresql]" in refusal("postgresql://db/x")
    monkeypatch.setitem(sys.modules, "fdb", SimpleNamespace())
    assert "pip uninstall fdb" in refusal(fdb_url)


_MISMATCH = (
    "The binding requires a library that supports API version {}, "
    "but the installed library supports a maximum version of {}."
)


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        ("Unable to locate the FoundationDB API shared library!", "foundationdb-clients"),
        (_MISMATCH.format(800, 730), "foundationdb==7.3.*"),
        (_MISMATCH.format(710, 630), "is of FoundationDB 6.3; upgrade"),
        ("Latest known FDB API version is 630", "7.1 or later"),
    ],
)
def test_a_binding_that_cannot_load_is_explained(monkeypatch, fdb_url, failure, remedy):
    def api_version(_):
        raise Exception(failure)

    monkeypatch.setitem(sys.modules, "fdb", SimpleNamespace(api_version=api_version))
    assert remedy in refusal(fdb_url)


def test_a_directory_keeps_to_its_database_once_it_may_hold_files():
    kept, started = "postgresql://me:old@db/x", Plan(started=True)
    assert resume_engine(started, kept, None).url == kept
    assert "new" in resume_engine(started, kept, choose_engine("postgresql://me:new@db/x")).url
    for other in map(choose_engine, ("embedded", "postgresql://db/y", f"{kept}?prefix=p")):
        assert resume_engine(Plan(), kept, other) is other
        with pytest.raises(SetupError, match=r"made with --engine postgresql://db:5432/x;"):
            resume_engine(started, kept, other)
    with pytest.raises(SetupError, match="made with --engine embedded"):
        resume_engine(started, None, choose_engine(kept))


def test_only_the_embedded_engine_needs_a_directory(shell):
    shell.env["EMBERFS_TOKEN"] = "token"
    assert "pass --data-dir" in shell.refuses("serve", "manager")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        where = f"postgresql://127.0.0.1:{silent.getsockname()[1]}/x"
        manager = shell.start("serve", "manager", "--listen=127.0.0.1:0", "--engine", where)
        assert b"listening on" in manager.stderr.readline()
        assert f"waiting for the engine: the metadata store at {where}".encode() in (
            manager.stderr.readline()
        )
        manager.terminate()
        assert manager.wait() == 0
