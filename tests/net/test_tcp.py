import asyncio
import socket

from emberfs.runtime.tcp import TcpNetwork


class End(asyncio.Protocol):
    def __init__(self):
        self.made = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.made.set_result(transport)


async def test_both_ends_of_a_loopback_connection_are_unpaced():
    network, near, far = TcpNetwork(), End(), End()
    listener = await network.listen("127.0.0.1:0", lambda: far)
    await network.connect(listener.address, near)
    for transport in (await near.made, await far.made):
        connection = transport.get_extra_info("socket")
        name = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        assert name.rstrip(b"\0") == b"reno"
        transport.close()
    listener.close()
