"""A job's state in the form that DCP handles well, and the way back.

DCP loads a value that was under the key 0 into a new key "0", and pickles whole any tuple, and any
model below the top level. After a load, the job's own objects would be as stale as before.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from emberfs.workloads.checkpoint.checks import CheckpointError
from emberfs.workloads.checkpoint.moments import Moments

_SCALARS = (int, float, str, bytes, type(None))


class Outline:
    """`plain` is the value as dicts with string keys and lists, around the job's own tensors."""

    def __init__(self, value: Any, moments: Moments | None, path: tuple[Any, ...] = ()) -> None:
        self._value = content = value
        self._stateful = bool(path) and _is_stateful(value)
        if self._stateful:
            content = moments.state_dict(value, path) if moments else value.state_dict()
        self._content = content
        self._parts: dict[Any, Outline] = {}
        self.plain: Any = content
        if isinstance(content, Mapping):
            self.plain = {}
            # In one order on all ranks, since a state_dict() may use collectives.
            for key in content if path else sorted(content, key=str):
                if str(key) in self.plain:
                    name = ".".join(map(str, (*path, key)))
                    raise CheckpointError(f"two keys would both be stored as {name!r}; rename one")
                self._parts[key] = Outline(content[key], moments, (*path, str(key)))
                self.plain[str(key)] = self._parts[key].plain
        elif isinstance(content, list | tuple) and _has_parts(content):
            self._parts = {n: Outline(each, moments, (*path, n)) for n, each in enumerate(content)}
            self.plain = [part.plain for part in self._parts.values()]

    def restore(self, loaded: Any) -> Any:
        """Takes what a load left in the place of `plain`. Returns what belongs in the value's."""
        content = self._refilled(loaded) if self._fits(loaded) else loaded
        if not self._stateful:
            return content
        self._value.load_state_dict(content)
        return self._value

    def _fits(self, loaded: Any) -> bool:
        """DCP copies lists, and may put a value that was saved whole in a container's place."""
        if isinstance(self._content, Mapping):
            return loaded is self.plain
        return bool(self._parts) and type(loaded) is list and len(loaded) == len(self._parts)

    def _refilled(self, loaded: Any) -> Any:
        content = self._content
        values = {
            key: part.restore(loaded[str(key) if isinstance(loaded, dict) else key])
            for key, part in self._parts.items()
        }
        if isinstance(content, tuple):
            return getattr(content, "_make", type(content))(values.values())
        for key, value in values.items():
            if value is not content[key]:
                content[key] = value
        return content


def _is_stateful(value: Any) -> bool:
    # The protocol's check is slow, and a list of losses may be long.
    return not isinstance(value, (*_SCALARS, torch.Tensor, type)) and isinstance(value, Stateful)


def _has_parts(value: Any, *, in_tuple: bool = False) -> bool:
    """Whether it must be taken apart. DCP looks into a list's dicts, but never into a tuple."""
    if isinstance(value, torch.Tensor) or _is_stateful(value):
        return True
    if isinstance(value, Mapping):
        return not in_tuple or any(_has_parts(each, in_tuple=True) for each in value.values())
    if isinstance(value, list | tuple):
        in_tuple = in_tuple or isinstance(value, tuple)
        return any(_has_parts(each, in_tuple=in_tuple) for each in value)
    return False
