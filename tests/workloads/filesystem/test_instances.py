"""Which cluster a URL reaches, and as whom."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import PurePosixPath

import fsspec
import pytest

import emberfs
from emberfs.workloads.filesystem import EmberFileSystem
from tests.support.cluster import LocalCluster


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    flags = "--storage", 1, "--replicas", 1
    with LocalCluster(tmp_path_factory.mktemp("other") / "cluster", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def user_token(cluster):
    return cluster.run("token", "create", "fsspec-user", "--uid", 4321).stdout.strip()


def test_url_with_an_address_reaches_that_cluster(ember, folder, other):
    url = f"{other.url}{folder}/file"
    with fsspec.open(url, "wb", token=other.token) as file:
        file.write(b"there")
    with other.connect() as client:
        assert client.read_files([f"{folder}/file"]) == [b"there"]
    assert ember.ls(folder) == []
    fs, path = fsspec.url_to_fs(url, token=other.token)
    assert (path, fs.unstrip_protocol(path), fs.cat(url)) == (f"{folder}/file", url, b"there")


def test_url_may_list_several_managers(ember, folder, cluster):
    address = cluster.url.removeprefix("ember://")
    fs, path = fsspec.url_to_fs(f"{cluster.url},{address}{folder}")
    assert path == folder and fs.isdir(path)


def test_instance_refuses_a_url_of_another_cluster(ember, folder, other):
    ember.touch(f"{folder}/file")
    for call in (ember.rm, ember.cat, ember.touch, ember.glob, ember.find):
        with pytest.raises(ValueError, match="not on this file system's cluster"):
            call(f"{other.url}{folder}/file")
    assert ember.exists(f"{folder}/file")


def test_directory_in_the_place_of_the_host_is_refused(ember):
    with pytest.raises(ValueError, match="write 'ember:///dir/file'"):
        fsspec.open("ember://dir/file", "wb")
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        ember.pipe("ember://dir/file", b"")


@pytest.mark.parametrize("url", [PurePosixPath("ember:///dir/file"), "memory://dir/file"])
def test_mangled_or_foreign_url_is_not_taken_for_a_path(ember, url):
    with pytest.raises(ValueError, match="not an emberfs path"):
        ember.pipe(url, b"")


def test_misspelt_option_is_refused(ember):
    with pytest.raises(TypeError, match="no storage option 'url'"):
        fsspec.filesystem("ember", url="ember://127.0.0.1:1")


def test_new_default_cluster_gets_a_new_instance_and_pickles_keep_theirs(
    ember, folder, other, monkeypatch
):
    saved = pickle.dumps(ember)
    with monkeypatch.context() as changed:
        changed.setenv("EMBERFS_CLUSTER", other.url)
        assert pickle.loads(saved).exists(folder)
        changed.setenv("EMBERFS_TOKEN", other.token)
        assert not fsspec.filesystem("ember").exists(folder)
    assert pickle.loads(saved) == ember


def test_token_does_not_show(ember, cluster, user_token):
    fs = fsspec.filesystem("ember", token=user_token)
    shown = [repr(fs), fs.to_json(include_password=False), repr(EmberFileSystem._cache)]
    assert not any(user_token in text for text in shown)
    assert cluster.token.encode() not in pickle.dumps(ember)
    with pytest.raises(ValueError, match="takes no user or token") as refusal:
        fsspec.open(cluster.url.replace("//", f"//{user_token}@"))
    assert user_token not in str(refusal.value)


def test_instances_do_not_lend_their_identity(ember, folder, cluster, user_token, monkeypatch):
    secret = f"{folder}/secret"
    with cluster.connect() as owner, emberfs.connect(cluster.url, token=user_token) as user:
        owner.write_files({secret: b"x"}, permissions=0o600)
        owner.chmod(folder, 0o777)
        monkeypatch.setenv("EMBERFS_TOKEN", user_token)
        assert EmberFileSystem(owner).cat(secret) == b"x"
        assert EmberFileSystem(token=cluster.token).cat(secret) == b"x"
        assert EmberFileSystem(owner) != EmberFileSystem(user)
        for fs in (EmberFileSystem.current(), EmberFileSystem(user), EmberFileSystem()):
            with pytest.raises(PermissionError):
                fs.cat(secret)
        with fs.transaction:
            fs.pipe(f"{folder}/own/file", b"mine")
        assert fs.cat_ranges([f"{folder}/own/file"], -2, None) == [b"ne"]
        fs.rm(f"{folder}/own", recursive=True)


def test_threads_share_a_session(ember):
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(fsspec.filesystem, "ember").result()
    assert theirs is not ember and theirs._client is ember._client


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_works_in_a_child_and_then_in_the_parent(ember, folder, method):
    with ember.open(f"{folder}/parent", "wb") as file:
        file.write(b"before ")
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
            child.submit(ember.pipe, f"{folder}/child", b"hello").result()
        file.write(b"after")
    assert list(ember.cat(f"{folder}/*").values()) == [b"hello", b"before after"]


def test_outage_never_reads_as_absence(ember, other):
    fs = fsspec.filesystem("ember", cluster=other.url, token=other.token, timeout=1)
    fs.pipe("/outage/file", b"x")
    calls = [fs.exists, fs.isfile, fs.isdir, fs.lexists, lambda path: list(fs.walk(path))]
    calls += [lambda path: fs.cat([path], on_error="omit")]
    (meta,) = other.services("meta")
    os.kill(meta["pid"], signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(len(calls)) as threads:
            outcomes = [threads.submit(call, "/outage/file") for call in calls]
    finally:
        os.kill(meta["pid"], signal.SIGCONT)
    assert [type(each.exception()) for each in outcomes] == [TimeoutError] * len(calls)
