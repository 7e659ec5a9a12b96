"""A file for each sample."""

import errno
import os
import posixpath
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from emberfs import Client
from emberfs.workloads.data.dataset import Dataset, Transform
from emberfs.workloads.data.errors import DatasetError
from emberfs.workloads.data.finding import Path, files_below
from emberfs.workloads.data.shards import Numbers


class FolderDataset(Dataset):
    """The files below `root`, as bytes. `transform` gets those bytes.

    With `labels`, a sample is (data, label), and the label numbers the top folder that it is in.
    """

    def __init__(
        self,
        fs: Client,
        root: Path,
        *,
        suffixes: str | Iterable[str] = "",
        labels: bool = False,
        transform: Transform = None,
    ) -> None:
        super().__init__(transform)
        self._fs, self._labelled = fs, labels
        self._prefix = posixpath.join(os.fsdecode(root), "")
        wanted = tuple(map(str.lower, [suffixes] if isinstance(suffixes, str) else suffixes))
        names = bytearray()
        numbers: dict[str, int] = {}
        targets = []
        for entry in files_below(fs, self._prefix):
            if not entry.name.lower().endswith(wanted):
                continue
            if entry.is_symlink():
                entry.stat()
            name = entry.path.removeprefix(self._prefix)
            names += os.fsencode(name) + b"\0"
            if labels:
                folder, slash, _ = name.partition("/")
                if not slash:
                    raise DatasetError(
                        f"{entry.path!r} is in no class's folder; move it, or give suffixes"
                    )
                targets.append(numbers.setdefault(folder, len(numbers)))
        if not names:
            which = f" that ends in {' or '.join(wanted)}" if any(wanted) else ""
            raise FileNotFoundError(errno.ENOENT, f"there is no file{which} below", root)
        self.classes: list[str] = []
        if labels:
            # Empty folders count, so that splits which lack a class's samples agree on the rest.
            tops = (entry for entry in fs.scandir(self._prefix) if entry.name[0] != ".")
            self.classes = sorted({*numbers, *(entry.name for entry in tops if entry.is_dir())})
        label_of = {name: label for label, name in enumerate(self.classes)}
        self.targets: Numbers = np.array([label_of[name] for name in numbers], np.int64)[targets]
        self._keep(bytes(names))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __repr__(self) -> str:
        return f"<FolderDataset: {len(self)} files below {self._prefix!r}>"

    def path(self, index: int) -> str:
        """The file that holds a sample."""
        return self._paths(self._checked([index]))[0]

    def __getstate__(self) -> dict[str, Any]:
        packed = zlib.compress(self._names, 1), zlib.compress(self.targets.tobytes(), 1)
        return {**self.__dict__, "_names": packed[0], "targets": packed[1], "_starts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.targets = np.frombuffer(zlib.decompress(state["targets"]), np.int64).copy()
        self._keep(zlib.decompress(state["_names"]))

    def _keep(self, names: bytes) -> None:
        """As one object: reference counts would make forked workers copy a list's pages."""
        self._names = names
        ends = np.flatnonzero(np.frombuffer(names, np.uint8) == 0)
        self._starts: Numbers = np.concatenate([[0], ends + 1])

    def _paths(self, indexes: Numbers) -> list[str]:
        bounds = zip(
            self._starts[indexes].tolist(), self._starts[indexes + 1].tolist(), strict=True
        )
        return [self._prefix + os.fsdecode(self._names[start : end - 1]) for start, end in bounds]

    def _read(self, indexes: Numbers) -> list[bytes]:
        return self._fs.read_files(self._paths(indexes))

    def _samples(self, indexes: Any) -> Any:
        samples = super()._samples(indexes)
        if not self._labelled:
            return samples
        return list(zip(samples, self.targets[self._checked(indexes)].tolist(), strict=True))
