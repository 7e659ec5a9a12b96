"""Images made without a registry: a Debian base, and stand-ins for the databases' own."""

import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from tests.cluster.docker import docker, run

RECIPES = Path(__file__).with_name("images")
LABEL = "emberfs-test"
_CERTIFICATES = "/usr/local/share/host-certificates.pem"
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "default-timeout", "timeout")
PROXIES = [
    n for each in ("http", "https", "no") for n in (f"{each}_proxy", f"{each.upper()}_PROXY")
]


def make_base(tag, label, scratch):
    """It trusts the certificates that this machine does, and uses the same package index."""
    root = scratch / "root"
    mirror = os.environ.get("EMBERFS_TEST_DEBIAN_MIRROR", "").split()
    run("debootstrap", "--variant=minbase", "bookworm", root, *mirror)
    import_base(root, tag, label)
    shutil.rmtree(root)


def import_base(root, tag, label):
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    (root / "etc/dpkg/dpkg.cfg.d/unsynced").write_text("force-unsafe-io\n")
    # As in Debian's own image, installing a server does not start it.
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    settings = _pip_settings()
    lines = [f"{name} = {settings[name]}" for name in _PIP_SETTINGS if name in settings]
    if certificates := settings.get("cert") or ssl.get_default_verify_paths().cafile:
        shutil.copyfile(certificates, root / _CERTIFICATES[1:])
        lines.append(f"cert = {_CERTIFICATES}")
    (root / "etc/pip.conf").write_text("\n".join(["[global]", *lines, ""]))
    with subprocess.Popen(["tar", "-C", root, "-c", "."], stdout=subprocess.PIPE) as tar:
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        changes = ["--change", path, "--change", f"LABEL {LABEL}={label}"]
        docker("import", *changes, "-", tag, stdin=tar.stdout)
    assert tar.returncode == 0


def make_postgresql(tag, base):
    _build(tag, base, RECIPES / "postgresql.Dockerfile", RECIPES)


def make_foundationdb(tag, base, server, scratch):
    context = shutil.copytree(RECIPES, scratch / "foundationdb")
    client = shutil.which("fdbcli", path=server.parent) or shutil.which("fdbcli")
    assert client, f"there is no fdbcli beside {server} or on PATH"
    for directory in ("usr/bin", "usr/lib"):
        (context / directory).mkdir(parents=True)
    shutil.copy(server, context / "usr/bin/fdbserver")
    shutil.copy(client, context / "usr/bin/fdbcli")
    shutil.copy(_find_library(server), context / "usr/lib/libfdb_c.so")
    version = re.search(r"\(v(\d+\.\d+\.\d+)", run(server, "--version"))[1]
    (context / "version").write_text(f"{version}\n")
    _build(tag, base, context / "foundationdb.Dockerfile", context)


def _find_library(server):
    places = [server.parent, server.parent.parent / "lib"]
    places += os.environ.get("LD_LIBRARY_PATH", "").split(":")
    found = [path for each in places if (path := Path(each, "libfdb_c.so")).exists()]
    assert found, f"there is no libfdb_c.so near {server}; name its directory in LD_LIBRARY_PATH"
    return found[0]


def _pip_settings():
    """The environment's are listed first, and count most."""
    listed = re.findall(
        r"^\S+\.([\w-]+)='(.*)'$", run(sys.executable, "-m", "pip", "config", "list"), re.M
    )
    return dict(reversed(listed))


def _build(tag, base, recipe, context):
    arguments = [f"--build-arg={each}" for each in (f"BASE_IMAGE={base}", *PROXIES)]
    docker("build", "--network=host", "--force-rm", *arguments, "-t", tag, "-f", recipe, context)
