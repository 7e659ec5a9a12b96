"""TLS on both carriers of real services."""

import asyncio
import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

import emberfs
from emberfs.address import split_address
from emberfs.errors import RpcError, SetupError
from emberfs.net.client import FrameChannels
from emberfs.net.grpc_carrier import GrpcChannels
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Empty
from emberfs.runtime import Runtime
from emberfs.runtime.tcp import TcpNetwork
from emberfs.runtime.tls import Tls
from tests.support.cluster import LocalCluster

MANUAL = Path(__file__).parents[2] / "docs" / "security.md"


def make_certificates(directory):
    """With the manual's own commands."""
    [script] = [part for part in MANUAL.read_text().split("```") if "openssl req" in part]
    subprocess.run(["sh", "-ec", script.removeprefix("sh")], cwd=directory, check=True)
    return Tls(*(str(directory / name) for name in ("ca.pem", "node.pem", "node.key")))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def secured(tmp_path_factory, tls):
    flags = ["--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key]
    cluster = LocalCluster(tmp_path_factory.mktemp("tls") / "c", *flags)
    with cluster:
        cluster.env["EMBERFS_TLS_CA"] = tls.ca
        yield cluster


def channels_of(carrier, token, tls):
    if carrier == "grpc":
        return GrpcChannels(token, tls)
    return FrameChannels(Runtime(network=TcpNetwork(tls)), token)


async def status_by(carrier, address, token, tls):
    channels = channels_of(carrier, token, tls)
    try:
        return (
            await channels.call(address, methods.GET_STATUS, Empty(), timeout_seconds=60)
        ).message
    finally:
        await channels.close()


def test_a_cluster_replicates_and_serves_under_tls(secured, tls, monkeypatch):
    monkeypatch.setenv("EMBERFS_TLS_CA", tls.ca)
    data = os.urandom(20 << 20)
    token = secured.run("token", "create", "root", "--uid", 0).stdout
    with emberfs.connect(secured.url, token=token) as fs:
        fs.write_files({"/large": data, "/small": b"x"})
        assert fs.read_files(["/large", "/small"]) == [data, b"x"]
        with fs.open("/large", "rb") as file:
            offsets = range(0, len(data), 70_000)
            assert file.read_ranges(offsets, 99) == [data[at : at + 99] for at in offsets]
    secured.run("scrub")


def test_env_prints_all_that_a_client_needs(secured, cluster):
    clean = {name: value for name, value in secured.env.items() if "EMBERFS" not in name}
    script = 'eval "$("$0" -m emberfs env "$1")" && "$0" -m emberfs stat /'
    subprocess.run(["sh", "-c", script, sys.executable, secured.directory], env=clean, check=True)
    assert "TLS" not in cluster.run("env", cluster.directory).stdout


def test_the_library_reports_an_unusable_authority_as_an_os_error(secured, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBERFS_TLS_CA", str(tmp_path / "absent"))
    with pytest.raises(OSError, match="cannot read"):
        secured.connect()


@pytest.mark.parametrize("carrier", ["frames", "grpc"])
async def test_nothing_readable_crosses_the_wire(secured, tls, carrier):
    seen = bytearray()
    manager = split_address(secured.url.removeprefix("ember://"))

    async def copy_to(reader, writer):
        while data := await reader.read(1 << 16):
            seen.extend(data)
            writer.write(data)
        writer.close()

    async def tap(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection(*manager)
        both = copy_to(reader, inner_writer), copy_to(inner_reader, writer)
        await asyncio.gather(*both, return_exceptions=True)

    async with await asyncio.start_server(tap, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        status = await status_by(carrier, address, secured.token, Tls(tls.ca))
    assert status.healthy
    assert len(seen) > status.ByteSize()
    assert secured.token.encode() not in seen
    assert status.cluster_id.encode() not in seen


@pytest.mark.parametrize("carrier", ["frames", "grpc"])
async def test_only_a_trusted_certificate_for_that_host_is_talked_to(
    secured, tls, stranger, carrier
):
    address = secured.url.removeprefix("ember://")
    unnamed = address.replace("127.0.0.1", "localhost")
    for where, settings in (address, Tls()), (address, Tls(stranger.ca)), (unnamed, Tls(tls.ca)):
        with pytest.raises(RpcError):
            await status_by(carrier, where, secured.token, settings)


def test_each_mismatch_is_explained_in_a_line(cluster, secured, tls, stranger):
    for target, authority, hint in [
        (secured, "", "if the cluster uses TLS"),
        (secured, stranger.ca, "certificate is refused"),
        (cluster, tls.ca, "does the cluster use TLS"),
    ]:
        view = copy.copy(target)
        view.env = target.env | {"EMBERFS_TLS_CA": authority}
        [line] = view.run("ls", "/", check=False).stderr.splitlines()
        assert hint in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(tls, tmp_path, encoding):
    for path in map(Path, (tls.ca, tls.cert, tls.key)):
        text = f"# Schlüssel\n\n{path.read_text()}".replace("\n", "\r\n")
        (tmp_path / path.name).write_bytes(text.encode(encoding))
    saved = Tls(*(str(tmp_path / name) for name in ("ca.pem", "node.pem", "node.key")))
    assert len(saved.client_context().get_ca_certs()) == 1
    saved.server_context()


def test_a_service_never_starts_without_tls_by_mistake(tls, stranger, tmp_path):
    locked = str(tmp_path / "locked.key")
    command = [
        "openssl",
        "pkey",
        "-in",
        tls.key,
        "-aes128",
        "-passout",
        "pass:abcd",
        "-out",
        locked,
    ]
    subprocess.run(command, check=True)
    for settings, cause in [
        (Tls(tls.ca), "needs a certificate"),
        (Tls("", tls.cert, tls.key), "EMBERFS_TLS_CA"),
        (Tls(tls.ca, tls.cert, stranger.key), "is not the key of"),
        (Tls(tls.ca, tls.key, tls.cert), "holds no certificate"),
        (Tls(tls.ca, tls.cert, locked), "passphrase"),
        (Tls(str(tmp_path / "absent"), tls.cert, tls.key), "cannot read"),
    ]:
        with pytest.raises(SetupError, match=cause):
            asyncio.run(TcpNetwork(settings).listen("127.0.0.1:0", asyncio.BufferedProtocol))
