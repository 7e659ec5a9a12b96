"""Hosts as network namespaces on one bridge, and partitions between them."""

import asyncio
import ctypes
import os
import shutil
import subprocess

from emberfs.address import split_address

_CLONE_NEWPID = 0x20000000
_PREFIX = "10.77.0"
_SEARCHED = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_TOOLS = {tool: shutil.which(tool, path=_SEARCHED) for tool in ("ip", "nft", "setpriv", "unshare")}


def why_not():
    """What keeps this process from making namespaces, if anything."""
    if os.geteuid():
        return "network namespaces need root"
    if missing := [tool for tool, path in _TOOLS.items() if not path]:
        return f"{missing[0]} is missing; install iproute2, nftables and util-linux"
    probe = [_TOOLS["unshare"], "--net", "--pid", "--fork", "--mount-proc", "true"]
    return subprocess.run(probe, capture_output=True, text=True).stderr.strip()


def run_enclosed(command):
    """Runs it as the first process of new pid, network and mount namespaces; returns its status.

    However it or this process ends, the kernel then removes every process, link and rule that it
    made. This process can start no other afterwards.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWPID):
        raise OSError(ctypes.get_errno(), "cannot make a pid namespace")
    prefix = [_TOOLS["setpriv"], "--pdeathsig=KILL", _TOOLS["unshare"], "--net", "--mount-proc"]
    process = subprocess.Popen([*prefix, *command], start_new_session=True)
    try:
        return process.wait()
    finally:
        process.kill()
        process.wait()


class Network:
    """Within `run_enclosed`. Clients are addresses of the bridge itself, so they can share this
    process; its first address is never cut off."""

    def __init__(self):
        assert os.getpid() == 1, "this would change the machine's own network"
        self._hosts = {}
        self._cuts = {}
        # Where `ip netns` keeps its names.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        _ip("link set lo up", "link add name hub type bridge", "link set hub up")
        _ip(f"address add {_PREFIX}.1/24 dev hub")

    def host(self, name):
        if name not in self._hosts:
            host = self._hosts[name] = f"{_PREFIX}.{len(self._hosts) + 2}"
            if name.startswith("client"):
                _ip(f"address add {host}/24 dev hub")
            else:
                _ip(
                    f"netns add {name}",
                    f"link add name {name} type veth peer name eth0 netns {name}",
                    f"link set {name} master hub up",
                )
                inside = f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"
                _ip(*inside, options=["-netns", name])
        return self._hosts[name]

    def launcher(self, name):
        return [_TOOLS["ip"], "netns", "exec", name]

    def cut(self, pairs):
        """Silently drops packets from the first of each pair to the second, until `mend`."""
        ticket = object()
        self._cuts[ticket] = pairs
        self._apply()
        return ticket

    def mend(self, ticket):
        del self._cuts[ticket]
        self._apply()

    def _apply(self):
        pairs = {pair for pairs in self._cuts.values() for pair in pairs}
        listed = ", ".join(f"{self._hosts[a]} . {self._hosts[b]}" for a, b in sorted(pairs))
        rule = f"ip saddr . ip daddr {{ {listed} }} drop;" if pairs else ""
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {rule} }};"
            for hook in ("input", "forward", "output")
        ]
        script = f"flush ruleset\ntable bridge cuts {{ {' '.join(chains)} }}\n"
        subprocess.run([_TOOLS["nft"], "-f", "-"], input=script, text=True, check=True)


class FromHost:
    """A Runtime's network, whose connections come from one address."""

    encrypted = False

    def __init__(self, host):
        self._host = host

    async def connect(self, address, protocol):
        await asyncio.get_running_loop().create_connection(
            lambda: protocol, *split_address(address), local_addr=(self._host, 0)
        )


def _ip(*lines, options=()):
    command = [_TOOLS["ip"], *options, "-batch", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
