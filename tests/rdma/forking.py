"""A program that forks as a DataLoader does, inside the block of a registered buffer."""

import gc
import os
import sys

import emberfs
from emberfs.net.rdma import device
from tests.rdma.rig import MIB, pattern


def queue_pairs(fs):
    connections = fs._aio._connection._core.frames._connections.values()
    return {each.rdma._pair for each in connections if each.rdma.ready}


def main(path):
    buffer, expected = bytearray(MIB), pattern(MIB)
    with emberfs.connect(timeout=600) as fs, fs.register_buffer(buffer):

        def read():
            buffer[:] = bytes(MIB)
            fs.readinto_ranges(buffer, [path], [0], MIB)
            assert buffer == expected

        read()
        before = queue_pairs(fs)
        assert [each.lent_bytes for each in device._devices.values()] == [MIB]
        if not (child := os.fork()):
            assert buffer == expected
            read()
            assert queue_pairs(fs).isdisjoint(before)
            gc.collect()
            return  # Through both blocks, and then every finalizer.
        read()
        assert os.waitpid(child, 0)[1] == 0
        read()
        assert queue_pairs(fs) == before != set()


if __name__ == "__main__":
    main(sys.argv[1])
