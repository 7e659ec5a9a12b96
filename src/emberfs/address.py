"""HOST:PORT addresses and cluster URLs."""

from emberfs.errors import SetupError

SCHEME = "ember://"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise SetupError(f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:7400")
    return host.removeprefix("[").removesuffix("]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_cluster_url(url: str) -> tuple[str, ...]:
    """The managers' addresses in ember://HOST:PORT[,HOST:PORT...]."""
    url = url.strip()
    if not url.lower().startswith(SCHEME):
        raise SetupError(f"{url!r} is not a cluster URL; write ember://HOST:PORT[,HOST:PORT...]")
    hosts = url[len(SCHEME) :].rstrip("/").split(",")
    return tuple(join_address(*split_address(host)) for host in hosts)
