"""The files of a local cluster."""

import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

from emberfs.cli.local.plan import Plan
from emberfs.errors import SetupError

FORMAT = 1
MARKER = "emberfs-cluster.json"
_AUTHORITY = "tls-ca"
_ORIGIN = "origin"
_UNFINISHED = ".unfinished"


class ClusterDirectory:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.logs = self.path / "logs"

    def data_dir(self, role: str, name: str) -> Path:
        """Managers share one store, and meta servers another."""
        return self.path / (name if role == "storage" else role)

    def create(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise SetupError(f"{self.path} is not a directory; name a new or empty one")
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for each in missing:
            _sync_directory(each.parent)

    def read_plan(self) -> Plan | None:
        """None if the directory is not formatted."""
        marker = self.path / MARKER
        try:
            fields = json.loads(marker.read_bytes())
            version = fields.pop("format")
            if version > FORMAT:
                raise SetupError(
                    f"{self.path} has format {version}, and this emberfs reads up to {FORMAT}; "
                    "upgrade emberfs"
                )
            fields.setdefault("cluster_id", "")
            plan = Plan(**fields)
            numbers = [plan.managers, plan.meta, plan.storage, plan.replicas, plan.capacity or 1]
            if (
                fields.keys() == asdict(plan).keys()
                and type(plan.cluster_id) is str
                and all(type(each) is int and each > 0 for each in numbers)
                and len(plan.ports) == plan.managers + plan.meta + plan.storage
                and all(type(port) is int and 0 < port < 65536 for port in plan.ports.values())
                and plan.ports.keys() == plan.roles().keys()
            ):
                return plan
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise SetupError(f"{marker} is damaged; restore it from a copy")

    def require_plan(self) -> Plan:
        if plan := self.read_plan():
            return plan
        raise SetupError(f"{self.path} holds no cluster; name the directory given to `emberfs up`")

    def require_empty(self) -> None:
        others = sorted(set(os.listdir(self.path)) - {"lost+found", MARKER + _UNFINISHED})
        if others:
            raise SetupError(
                f"{self.path} holds other files, such as {others[0]!r}, and no cluster; "
                "name a new or empty directory"
            )

    def require_stores(self) -> None:
        # A service would format a new store, whose ids would name the old files' chunks.
        for role in ("manager", "meta"):
            store = self.data_dir(role, role)
            if not (store.is_dir() and os.listdir(store)):
                raise SetupError(
                    f"the cluster's store {store} is gone; restore it or use a new directory"
                )

    def require_original(self) -> None:
        # A copy has disks of its own, but would change the original's metadata.
        if self.relocated():
            raise SetupError(
                f"{self.path} was copied or moved, and two copies cannot share a database; "
                f"if no other will ever run, remove {self.path / _ORIGIN}"
            )

    def save(self, plan: Plan) -> None:
        """Also formats. The marker comes first; all else is made again if a crash left it out."""
        if plan != self.read_plan():
            self._write(MARKER, json.dumps({"format": FORMAT, **asdict(plan)}, indent=2))
        # A copy's stores name the original's addresses. Only the token keeps the two apart.
        if self.relocated() or not ((self.path / "token").exists() and self.token()):
            self._write("token", secrets.token_hex(32))
        if self._origin() != self.path.as_uri():
            self._write(_ORIGIN, self.path.as_uri())
        self.logs.mkdir(mode=0o700, exist_ok=True)
        for name, role in plan.roles().items():
            self.data_dir(role, name).mkdir(mode=0o700, exist_ok=True)
        _sync_directory(self.path)

    def relocated(self) -> bool:
        """Whether the directory was copied or moved since its token was made."""
        return self._origin() not in (None, self.path.as_uri())

    def token(self) -> str:
        return (self.path / "token").read_text("utf-8-sig").strip()

    def engine_url(self) -> str | None:
        try:
            return (self.path / "engine").read_text("utf-8-sig", errors="replace").strip()
        except FileNotFoundError:
            return None

    def save_engine_url(self, url: str) -> None:
        """Apart from the marker, because it may hold a password."""
        if url != self.engine_url():
            self._write("engine", url)

    def publish_url(self, url: str, authority: str = "") -> None:
        """`authority` is the file that clients must trust, if this run has TLS."""
        self.withdraw_url()
        if authority:
            self._write(_AUTHORITY, Path(authority).as_uri())
        self._write("url", url)

    def withdraw_url(self) -> None:
        (self.path / "url").unlink(missing_ok=True)
        (self.path / _AUTHORITY).unlink(missing_ok=True)

    def authority(self) -> str:
        try:
            uri = (self.path / _AUTHORITY).read_text("ascii", "replace").strip()
        except FileNotFoundError:
            return ""
        return unquote(uri.removeprefix("file://"), errors="surrogateescape")

    def _origin(self) -> str | None:
        try:
            return (self.path / _ORIGIN).read_text("ascii", "replace").strip()
        except FileNotFoundError:
            return None

    def _write(self, name: str, text: str) -> None:
        unfinished = self.path / (name + _UNFINISHED)
        unfinished.unlink(missing_ok=True)
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(self.path / name)
        _sync_directory(self.path)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
