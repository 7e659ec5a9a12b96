"""What the machine does with no distributed file system in the way."""

import mmap
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.compare import fio
from benchmarks.compare.entrant import Entrant, Method, Plan, Work
from benchmarks.compare.rows import MACHINE, Phase, Row
from benchmarks.systems import COPIES
from emberfs.bench.target import MIB

_DEPTH = 64


class Machine(Entrant):
    name = MACHINE

    def __init__(self, directory: Path, plan: Plan) -> None:
        directory.mkdir()
        self.data_directories = [directory]
        self._large = directory / "large"
        self._written = directory / "written"
        self._plan = plan

    def prepare(self, phase: Phase) -> None:
        if phase in (Phase.WARM, Phase.COLD) and not self._large.exists():
            _write(self._large, self._plan.size_bytes, direct=False)

    def methods(self, row: Row) -> list[Method]:
        match row:
            case Row.READ_WARM:
                # The default may pace its sends, as BBR does; Reno is always there, and does not.
                default = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
                return [
                    Method(f"sendfile, 1 connection, {name}", partial(self._sendfile, name))
                    for name in dict.fromkeys((default, "reno"))
                ]
            case Row.RANDOM_COLD:
                return [Method(f"io_uring, O_DIRECT, depth {_DEPTH}", self._random)]
            case Row.WRITE:
                return [
                    Method(
                        f"{name}, the disk's rate over {COPIES}",
                        partial(self._write_copies, direct),
                        after=self._written.unlink,
                    )
                    for name, direct in (("buffered", False), ("O_DIRECT", True))
                ]
        return []

    def _random(self) -> Work:
        return fio.on_file(
            self._large,
            *("--readonly", "--rw=randread", "--direct=1", "--randrepeat=0", "--norandommap"),
            *("--ioengine=io_uring", f"--iodepth={_DEPTH}", "--time_based"),
            f"--runtime={round(self._plan.seconds * 1000)}ms",
        )

    def _write_copies(self, direct: bool) -> Work:
        work = _write(self._written, COPIES * self._plan.write_bytes, direct)
        return replace(work, size_bytes=work.size_bytes // COPIES)

    def _sendfile(self, congestion_control: str) -> Work:
        buffer = mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        with socket.socket() as listener, ThreadPoolExecutor(1) as sender:
            # Before connecting: a connection that BBR has begun stays paced.
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_CONGESTION, congestion_control.encode()
            )
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            with socket.create_connection(listener.getsockname()) as receiver:
                start, cpu_start, received = time.monotonic(), time.process_time(), 0
                sent = sender.submit(self._send, listener.accept()[0])
                while count := receiver.recv_into(buffer, MIB, socket.MSG_WAITALL):
                    received += count
                seconds = time.monotonic() - start
            sent.result()
        return Work(received // MIB, received, seconds, time.process_time() - cpu_start)

    def _send(self, connection: socket.socket) -> None:
        with connection, self._large.open("rb", buffering=0) as file:
            while os.sendfile(connection.fileno(), file.fileno(), None, self._plan.size_bytes):
                pass


def _write(path: Path, size_bytes: int, direct: bool) -> Work:
    flags = ("--rw=write", "--bs=16m", f"--direct={direct:d}", "--end_fsync=1")
    return fio.on_file(path, *flags, f"--size={size_bytes}", "--create_on_open=1")
