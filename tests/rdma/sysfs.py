"""Directories like /sys/class/infiniband, for cards and faults that no test machine has."""

UNUSED = "0000:" * 7 + "0000"
LINK_LOCAL = "fe80:0000:0000:0000:0202:c9ff:fe00:0001"
IPV4 = "0000:0000:0000:0000:0000:ffff:c000:0201"
ROCE_GIDS = [
    (LINK_LOCAL, "IB/RoCE v1"),
    (LINK_LOCAL, "RoCE v2"),
    (IPV4, "IB/RoCE v1"),
    (IPV4, "RoCE v2"),
    (UNUSED, ""),
]


def add_port(
    root, device, number=1, *, state="4: ACTIVE", layer="Ethernet", kind="1: CA", gids=ROCE_GIDS
):
    port = f"ports/{number}"
    files = {"node_type": kind, f"{port}/state": state, f"{port}/link_layer": layer}
    for index, (gid, version) in enumerate(gids):
        files |= {f"{port}/gids/{index}": gid, f"{port}/gid_attrs/types/{index}": version}
    for name, text in files.items():
        path = root / device / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
