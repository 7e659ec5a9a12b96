"""Real services on the device. The tests run in order, and the last ones change the cluster."""

import json
import os
import subprocess
import sys

import pytest

import emberfs
from emberfs import aio
from emberfs.chains import heads, reads
from emberfs.net.rdma.binding import verbs
from emberfs.net.rdma.calling import Caller
from emberfs.net.rdma.device import open_device
from emberfs.net.rdma.settings import Settings
from tests.faults.services import ROOT
from tests.rdma.rig import MIB, PACKET_BYTES, pattern, sent_packets, transport
from tests.rdma.services import ForkedServices, wait_until

pytestmark = pytest.mark.rdma

SIZE = 2 * MIB
PACKETS = SIZE // PACKET_BYTES


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    verbs()  # Once, for all of the services.
    with ForkedServices(tmp_path_factory.mktemp("rdma")) as running:
        with connect(running, "tcp") as fs:
            for name, replicas in ("/single", 1), ("/triple", 3):
                fs.mkdir(name)
                fs.set_layout(name, chunk_bytes=SIZE, stripe=1, replicas=replicas)
        yield running


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    """Else a slow guest would repeat requests, and blur the counts."""
    monkeypatch.setattr(reads, "ATTEMPT_SECONDS", 120)
    monkeypatch.setattr(heads, "ATTEMPT_SECONDS", 120)


def connect(services, mode):
    with transport(mode):
        return services.connect(timeout=600)


def packets_of(work, *arguments):
    before = sent_packets()
    work(*arguments)
    return sent_packets() - before


def check_read(fs, path, data):
    assert fs.read_files([path]) == [data]


def test_the_device_counts_the_packets_of_writes_and_of_reads(services):
    data, counts = pattern(SIZE), {}
    for mode in "tcp", "rdma":
        with connect(services, mode) as fs:
            path = f"/single/{mode}"  # One replica, so nothing is forwarded.
            counts[mode, "write"] = packets_of(fs.write_files, {path: data})
            counts[mode, "read"] = packets_of(check_read, fs, path, data)
    print(f"packets for {PACKETS} packets' worth of data: {counts}")
    assert counts["tcp", "write"] == counts["tcp", "read"] == 0
    assert min(counts["rdma", "write"], counts["rdma", "read"]) >= PACKETS


def test_the_device_counts_the_packets_of_forwarding(services):
    with connect(services, "tcp") as fs, fs.open("/triple/forwarded", "wb") as file:

        def write():
            file.pwrite(pattern(SIZE), 0)
            file.fsync()

        # Under `auto`, a link's first payloads go by TCP while its queue pair is set up.
        counts = [packets_of(write)]
        while counts[-1] < 2 * PACKETS:
            assert len(counts) < 10, counts
            counts.append(packets_of(write))
        print(f"packets for two hops of {PACKETS} packets' worth of data: {counts}")
        check_read(fs, "/triple/forwarded", pattern(SIZE))


async def test_batches_of_small_and_large_ranges_fill_a_registered_buffer(services):
    data, buffer = pattern(SIZE), bytearray(SIZE)
    offsets, lengths = [9, 70_000, 4096, 300_001], [5000, 1, 4096, MIB]
    expected = b"".join(data[at : at + size] for at, size in zip(offsets, lengths, strict=True))
    with transport("rdma"):
        fs = await aio.connect(services.url, token=services.token, timeout=600)
        device = open_device(Settings.from_environment())
    async with fs:
        await fs.write_files({"/single/batch": data})
        async with fs.register_buffer(buffer):
            await fs.readinto_ranges(buffer, ["/single/batch"] * 4, offsets, lengths)
            assert device.lent_bytes == SIZE
        assert device.lent_bytes == 0
    assert buffer[: len(expected)] == expected


def test_bytes_that_change_in_flight_are_caught_by_their_checksums(services, monkeypatch):
    receive, spoiled = Caller.receive, []

    def spoil(caller, call, signal):
        step = signal.WhichOneof("step")
        if step in spoiled or step not in ("want", "filled", "landed"):
            return receive(caller, call, signal)
        spoiled.append(step)
        if step == "landed":
            caller._transfers[call].sink[5] ^= 1
        elif step == "filled":
            caller._window.slot(signal.filled.slots[0], 9)[5] ^= 1
        else:
            source = caller._transfers[call].source
            source._later = iter([bytes(source.left_bytes)])
        return receive(caller, call, signal)

    monkeypatch.setattr(Caller, "receive", spoil)
    data, buffer = pattern(MIB), bytearray(MIB)
    with connect(services, "rdma") as fs:
        fs.write_files({"/single/spoiled": data})
        check_read(fs, "/single/spoiled", data)
        with fs.register_buffer(buffer):
            fs.readinto_ranges(buffer, ["/single/spoiled"], [0], MIB)
    assert (buffer, spoiled) == (data, ["want", "filled", "landed"])


def test_a_users_token_reads_and_writes_by_rdma(services):
    output = services.output("token", "create", "guest", "--uid", 4321)
    (token,) = (word for word in output.split() if word.startswith("ember-user"))
    with connect(services, "tcp") as fs:
        fs.chmod("/single", 0o777)
    with transport("rdma"), emberfs.connect(services.url, token=token, timeout=600) as fs:
        fs.write_files({"/single/guest": pattern(SIZE)})
        assert packets_of(check_read, fs, "/single/guest", pattern(SIZE)) >= PACKETS
        assert fs.stat("/single/guest").st_uid == 4321


def test_a_forked_child_reads_and_leaves_its_parent_connected(services):
    with connect(services, "tcp") as fs:
        fs.write_files({"/single/forked": pattern(MIB)})
    env = os.environ | {
        "EMBERFS_CLUSTER": services.url,
        "EMBERFS_TOKEN": services.token,
        "EMBERFS_TRANSPORT": "rdma",
        "RDMAV_FORK_SAFE": "1",  # As if another library had called ibv_fork_init.
    }
    command = [sys.executable, "-m", "tests.rdma.forking", "/single/forked"]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_finds_the_device(services):
    findings = json.loads(services.output("doctor", "--json", "--host-only"))["findings"]
    assert findings[-1]["detail"] == "rdma on rxe0 port 1 GID 1"


@pytest.mark.parametrize("step", ["want", "filled"], ids=["write", "read"])
def test_a_server_that_is_killed_in_mid_transfer_costs_no_data(services, monkeypatch, step):
    receive, killed = Caller.receive, []
    names = {services.network.host(name): name for name in services.of("storage")}

    def kill(caller, call, signal):
        receive(caller, call, signal)
        if signal.HasField(step) and not killed:  # After the first of the chunk's two batches.
            killed.append(names[caller._address.partition(":")[0]])
            services.kill(*killed)
            # It returns on a host without a device, and is brought up to date over TCP.
            services.without_device = {killed[0]} if step == "filled" else set()
            services.start(*killed)

    monkeypatch.setattr(Caller, "receive", kill)
    data = pattern(SIZE, seed=len(step))
    with connect(services, "rdma") as fs:
        fs.write_files({f"/triple/{step}": data})
        check_read(fs, f"/triple/{step}", data)
    assert killed
    services.wait_healthy()


def test_hosts_with_and_without_a_device_mix(services):
    (plain,) = services.without_device
    files = {f"/triple/mixed-{n}": pattern(MIB // 4, n) for n in range(9)}
    with connect(services, "auto") as fs:
        fs.write_files(files)
        wait_until(lambda: packets_of(fs.read_files, files) > 64, "some reads use RDMA")
        assert fs.read_files(files) == list(files.values())
    document = json.loads(services.output("status", "--json", "--timeout", 120))
    storage = [each for each in document["services"] if each["role"] == "storage"]
    expected = {name: "tcp" if name == plain else "rdma" for name in services.of("storage")}
    assert {each["id"]: each["transport"] for each in storage} == expected
    assert (document["client"]["transport"], document["client"]["storage"]) == ("mixed", expected)
    assert any(each["rdma_bytes"] for each in storage)
    services.output("scrub", "--timeout", 120)
