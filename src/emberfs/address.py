"""HOST:PORT addresses and cluster URLs."""

import re

from emberfs.errors import SetupError

SCHEME = "ember://"
_ADDRESS = re.compile(
    r"(?:(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)|\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%[\w-]+)?)\])"
    r":(?P<port>[0-9]{1,5})",
    re.ASCII,
)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or int(match["port"]) > 65535:
        raise SetupError(f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:7400")
    return match["name"] or match["ipv6"], int(match["port"])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_cluster_url(url: str) -> tuple[str, ...]:
    """The managers' addresses in ember://HOST:PORT[,HOST:PORT...]."""
    url = url.strip()
    if not url.lower().startswith(SCHEME):
        raise SetupError(f"{url!r} is not a cluster URL; write ember://HOST:PORT[,HOST:PORT...]")
    hosts = url[len(SCHEME) :].rstrip("/").split(",")
    return tuple(join_address(*split_address(host)) for host in hosts)
