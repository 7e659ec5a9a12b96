"""Room for what an optimizer had when it was saved. A new one has no moments to load into."""

from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata


class Moments:
    def __init__(self, metadata: Any) -> None:
        self._saved: dict[tuple[Any, ...], list[tuple[int, str, Any]]] = defaultdict(list)
        paths = metadata.planner_data or {}
        for name, item in metadata.state_dict_metadata.items():
            match paths.get(name):
                case (*owner, "state", str(number), str(key)) if number.isdecimal():
                    self._saved[tuple(owner)].append((int(number), key, item))

    def state_dict(self, owner: Any, path: tuple[Any, ...]) -> Any:
        """The owner's own; an optimizer's with room, which leaves the optimizer as it is."""
        content = owner.state_dict()
        if not (isinstance(owner, torch.optim.Optimizer) and "state" in content):
            return content
        weights = [weight for group in owner.param_groups for weight in group["params"]]
        state = dict(content["state"])
        for number, key, item in self._saved[path]:
            if number < len(weights) and key not in state.get(number, {}):
                state[number] = {**state.get(number, {}), key: _room(item, weights[number])}
        return {**content, "state": state}


def _room(item: Any, weight: Any) -> Any:
    if not isinstance(item, TensorStorageMetadata):
        return None
    if item.size == weight.shape and weight.ndim:  # Then it is sharded and placed as the weight is.
        return torch.zeros_like(weight, dtype=item.properties.dtype)
    return torch.zeros(item.size, dtype=item.properties.dtype, device="cpu")
