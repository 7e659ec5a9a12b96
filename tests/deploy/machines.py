"""Runs what the systemd units say, without systemd. A machine is a directory and an address."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.faults.services import ROOT, Loopback

UNITS = ROOT / "deploy/systemd"
PROGRAM = Path(sys.executable).with_name("emberfs")


def read_unit(name):
    """Each key's values, with those of the drop-in that all services share."""
    paths = [UNITS / re.sub(r"@\w+", "@", name)]
    if name.endswith(".service"):
        paths += UNITS.glob("emberfs-.service.d/*.conf")
    settings = defaultdict(list)
    for path in paths:
        for key, value in re.findall(r"^(\w+)=(.*)", path.read_text().replace("\\\n", ""), re.M):
            settings[key].append(value)
    return settings


class Machines:
    def __init__(self, directory):
        self.token = secrets.token_hex(32)
        self.processes = []
        self.network = Loopback()
        self._directory = directory

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def place(self, host, text):
        """Moves the paths and host names in a setting to where this test has them."""
        root = self._directory / host
        if not root.exists():
            shutil.copytree(UNITS / "etc", root / "etc/emberfs")
            (root / "etc/emberfs/token").write_text(f"{self.token}\n")
            (root / "mnt/ember").mkdir(parents=True)
        text = re.sub(r"\bnode\d\b", lambda name: self.network.host(name[0]), text)
        text = re.sub(r"/(etc/emberfs|srv/emberfs|mnt/ember)", rf"{root}/\1", text)
        return text.replace("/opt/emberfs/bin/emberfs", str(PROGRAM))

    def start(self, host, name):
        unit, credentials = read_unit(name), self._directory / "credentials" / host / name
        instance = name.partition("@")[2].removesuffix(".service")
        specifiers = {"%i": instance, "%H": host, "%d": str(credentials)}

        def expand(text):
            return re.sub("%.", lambda found: specifiers[found[0]], self.place(host, text))

        credentials.mkdir(parents=True)
        for each in unit["LoadCredential"]:
            credential, source = expand(each).split(":")
            (credentials / credential).write_text(self._adapt(host, Path(source).read_text()))
            (credentials / credential).chmod(0o440)
        environment = dict(expand(each).split("=") for each in unit["Environment"])
        if "storage" not in name:
            store = "manager" if "manager" in name else "meta"
            environment["EMBERFS_DATA_DIR"] = str(self._directory / store)
        [command] = unit["ExecStart"]
        environment["PATH"] = os.defpath
        self.processes.append(
            subprocess.Popen(shlex.split(expand(command)), env=environment, cwd="/")
        )

    def _adapt(self, host, config):
        """As an administrator would for this machine, but on loopback and the embedded engine."""
        config = config.replace('advertise = "node1"', f'advertise = "{host}"')
        config = re.sub(r'"fdb://.*"', '"embedded"', config.replace("0.0.0.0", host))
        return self.place(host, config)
