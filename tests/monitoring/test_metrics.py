"""What real services and mounts show to Prometheus, and to whom."""

import json
import os
import re
import socket
import ssl
from contextlib import ExitStack
from pathlib import Path

import pytest

from emberfs.address import split_address
from emberfs.errors import RpcError
from emberfs.manager.metrics import cluster_metrics
from emberfs.net import http
from emberfs.net.client import FrameChannels
from emberfs.proto import manager_pb2 as pb
from emberfs.proto import methods
from emberfs.proto.storage_pb2 import FetchRequest
from emberfs.runtime import Runtime
from tests.monitoring.scraping import Scrape, get, get_settled
from tests.support.cluster import LocalCluster, wait_until
from tests.trust.test_tls import make_certificates

ROOT = Path(__file__).parents[2]


def test_whatever_the_dashboard_the_rules_and_the_manual_name_is_exported(
    watched, places, mount, from_leader
):
    wait_until(lambda: from_leader().sum("emberfs_cluster_member_down"), "the third is missed")
    scrapes = [Scrape(each, watched.reader) for each in (*places.values(), mount.metrics)]
    exported = {sample.name for scrape in scrapes for sample in scrape.samples}
    files = ["deploy/monitoring/dashboard.json", "deploy/monitoring/alerts.yml"]
    for file in files:
        named = set(re.findall(r"\b(?:emberfs|process)_\w+", (ROOT / file).read_text()))
        assert named and named <= exported, file
    ours = {re.sub("_(bucket|sum|count)$", "", n) for n in exported if n.startswith("emberfs_")}
    assert set(re.findall(r"`(emberfs_\w+)", (ROOT / "docs/monitoring.md").read_text())) == ours


def test_every_alert_has_a_remedy():
    _, *alerts = (ROOT / "deploy/monitoring/alerts.yml").read_text().split("- alert: ")
    assert alerts and [each for each in alerts if "remedy: " not in each] == []


def test_disks_count_the_bytes_that_they_move_and_keep(watched, places):
    def totals():
        disks = [Scrape(places[f"storage-{number}"], watched.reader) for number in (1, 2, 3)]
        return [
            sum(disk.sum(name, **labels) for disk in disks)
            for name, labels in (
                ("emberfs_rpc_received_bytes_total", {"method": "Write"}),
                ("emberfs_rpc_received_bytes_total", {"method": "Forward"}),
                ("emberfs_rpc_sent_bytes_total", {"method": "Read"}),
                ("emberfs_disk_used_bytes", {}),
            )
        ]

    size, before = 4 << 20, totals()
    with watched.connect() as fs:
        fs.write_files({"/counted": os.urandom(size)})
        fs.read_files(["/counted"])
    grown = [(after - earlier) / size for after, earlier in zip(totals(), before, strict=True)]
    # Checksums travel along, and a busy machine may cause a retry.
    assert all(least <= each < 2 * least for each, least in zip(grown, (1, 2, 1, 3), strict=True))


async def test_a_failed_call_is_counted_by_its_code_and_timed(watched, places):
    channels = FrameChannels(Runtime(), watched.token)
    with pytest.raises(RpcError):
        await channels.call(places["storage-1"], methods.FETCH, FetchRequest(), timeout_seconds=60)
    await channels.close()
    scrape = Scrape(places["storage-1"], watched.reader)
    assert scrape.sum("emberfs_rpc_errors_total", method="Fetch", code="INVALID") == 1
    assert scrape.sum("emberfs_rpc_seconds_bucket", method="Fetch", le="30") == 1
    assert scrape.sum("emberfs_rpc_seconds_sum", method="Fetch") > 0


def test_a_meta_server_counts_its_transactions(watched, places):
    before = Scrape(places["meta-1"], watched.reader).sum("emberfs_meta_transactions_total")
    with watched.connect() as fs:
        for number in range(50):
            fs.mkdir(f"/directory-{number}")
    after = Scrape(places["meta-1"], watched.reader).sum("emberfs_meta_transactions_total")
    assert after >= before + 50


def test_a_mount_counts_operations_bytes_and_errors(watched, mount):
    before = Scrape(mount.metrics, watched.reader)
    with watched.connect() as fs:
        fs.write_files({"/elsewhere": b"x" * 1000})
    with mount.deadline():
        assert len((mount.path / "elsewhere").read_bytes()) == 1000
        (mount.path / "full").mkdir()
        (mount.path / "full/file").write_bytes(b"y" * 3000)
        with pytest.raises(OSError):
            (mount.path / "full").rmdir()
    after = Scrape(mount.metrics, watched.reader)

    def grown(name, **labels):
        return after.sum(name, **labels) - before.sum(name, **labels)

    assert grown("emberfs_fuse_sent_bytes_total", operation="read") == 1000
    assert grown("emberfs_fuse_received_bytes_total", operation="write") == 3000
    assert grown("emberfs_fuse_seconds_count", operation="mkdir") == 1
    assert grown("emberfs_fuse_errors_total", operation="rmdir", code="ENOTEMPTY") == 1


def test_a_mount_whose_port_is_taken_says_so_and_mounts_nothing(watched, mount, tmp_path):
    for address, cause in ((mount.metrics, "is in use"), ("7490", "write HOST:PORT")):
        done = watched.run("mount", tmp_path, "--metrics", address, check=False)
        [line] = done.stderr.splitlines()
        assert done.returncode == 1 and cause in line and not tmp_path.is_mount()


def test_every_manager_lists_every_service_and_names_stay_text(watched, places, from_leader):
    for manager in ("manager-1", "manager-2"):
        groups = json.loads(get_settled(places[manager], "/targets", watched.reader)[1])
        listed = {group["labels"]["service"]: group["targets"][0] for group in groups}
        assert listed.pop(watched.odd_name)
        assert listed == places
    wait_until(
        lambda: from_leader().sum("emberfs_cluster_member_down", member=watched.odd_name),
        "the odd name comes through",
    )


def test_no_page_is_served_without_a_token_in_force(watched, places, mount):
    leaver = watched.run("token", "create", "leaver", "--uid", 1234).stdout.strip()
    pages = [(address, "/metrics") for address in (*places.values(), mount.metrics)]
    pages += [(places[name], "/targets") for name in ("manager-1", "manager-2")]
    pages += [(places["storage-1"], "/calls")]

    def statuses(token):
        return {get_settled(address, path, token)[0] for address, path in pages}

    assert statuses(watched.token) == statuses(leaver) == {200}
    watched.run("token", "revoke", "leaver")
    for token in (None, watched.token[:-1], leaver[:-2], "\xe9", leaver):
        assert statuses(token) == {401}


def test_wrong_requests_are_told_what_to_send(watched, places):
    address = places["meta-1"]
    assert get(address, "/", watched.token) == (404, "there is no such page; ask for /metrics\n")
    for request, status in (
        (b"GET /" + b"x" * (http.MAX_REQUEST_BYTES - 5), b"431"),
        (b"GOT /metrics HTTP/1.1\r\n\r\n", b"400"),
    ):
        with socket.create_connection(split_address(address), 60) as connection:
            connection.sendall(request)
            assert connection.makefile("rb").read().split()[1] == status


def test_unfinished_requests_do_not_keep_a_scraper_out(watched, places):
    address = places["meta-1"]
    with ExitStack() as held:
        for _ in range(http.MAX_CONNECTIONS + 1):
            held.enter_context(socket.create_connection(split_address(address))).sendall(b"GET ")
        assert get(address, "/metrics", watched.token)[0] == 200


def test_under_tls_a_scraper_that_prefers_http2_is_served(tmp_path):
    tls = make_certificates(tmp_path)
    flags = ["--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key]
    with LocalCluster(tmp_path / "c", "--storage", 1, "--replicas", 1, *flags) as cluster:
        cluster.env["EMBERFS_TLS_CA"] = tls.ca
        context = ssl.create_default_context(cafile=tls.ca)
        context.set_alpn_protocols(["h2", "http/1.1"])
        address = cluster.url.removeprefix("ember://")
        plain = socket.create_connection(split_address(address), 60)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
            assert secured.selected_alpn_protocol() == "http/1.1"
        assert Scrape(address, cluster.token, context).sum("emberfs_cluster_disks") == 1
        shown = json.loads(cluster.run("top", "--json", "--interval", 0.1).stdout)
        assert any(service["calls"] for service in shown["services"])


def test_chains_are_judged_by_their_serving_replicas_and_a_move_is_no_damage():
    def chain(*disks, syncing=(), move=None):
        replicas = [pb.Replica(disk=disk, state=pb.SERVING) for disk in disks]
        replicas += [pb.Replica(disk=disk, state=pb.SYNCING) for disk in syncing]
        return pb.Chain(replicas=replicas, quorum=2, move=move)

    states = {1: "up", 2: "up", 3: "up", 4: "up", 5: "down", 6: "down", 7: "down"}
    disks = [pb.Service(role=pb.STORAGE, name=str(d), disk=d, state=s) for d, s in states.items()]
    disks[0].draining, disks[5].lost, disks[6].held_until = True, True, 1 << 40
    chains = [chain(1, 2, 3), chain(1, 2, 3, syncing=[4], move=pb.Move(source=1, target=4))]
    chains += [chain(1, 2, syncing=[4]), chain(1, 2, 5), chain(1, 2, 6), chain(1, 5, 6)]
    chains += [chain(5, 6, 7)]
    found = {
        family.name: {next(iter(s.labels.values()), ""): s.value for s in family.samples}
        for family in cluster_metrics(pb.Status(services=disks, routing={"chains": chains}))
    }
    assert found["emberfs_cluster_chains"] == {"whole": 2, "degraded": 3, "read_only": 1, "down": 1}
    assert found["emberfs_cluster_disks"] == {
        "up": 3,
        "draining": 1,
        "down": 1,
        "held": 1,
        "lost": 1,
    }
