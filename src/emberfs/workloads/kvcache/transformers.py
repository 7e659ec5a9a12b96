"""Prompts' caches for the causal language models of Hugging Face transformers."""

import json
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from emberfs.workloads.kvcache.cache import KVCache
from emberfs.workloads.kvcache.keys import Namespace

try:
    import torch
    from transformers.cache_utils import DynamicCache, DynamicLayer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"the adapter needs {error.name}; run `pip install torch transformers`", name=error.name
    ) from None

__all__ = ["PromptCache"]

_HASH_BYTES = 64 << 20
_SAMPLED_VALUES = 64
_origins: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""For each cache that `restore` made, the model's hash at the time."""


class PromptCache:
    """Saves and restores one unpadded prompt at a time.

    The namespace holds a hash of the model's configuration and of all its weights. `weights_id`
    stands in for the weights, which saves reading them; it must change whenever they do.
    """

    def __init__(
        self,
        cache: KVCache,
        model: Any,
        *,
        block_tokens: int = 32,
        rank: int = 0,
        salt: str = "",
        weights_id: str | None = None,
    ) -> None:
        self._cache, self._model = cache, model
        self._block_tokens, self._rank, self._salt = block_tokens, rank, salt
        self._weights_id = weights_id
        self._describe()

    @property
    def namespace(self) -> Namespace:
        """That of the model as it is now."""
        _require_eval(self._model)
        marks, configuration = _marks(self._model), _configuration(self._model)
        if marks != self._marks and self._weights_id is not None:
            raise ValueError("the weights have changed; make a PromptCache with a new weights_id")
        if (marks, configuration) != (self._marks, self._configuration):
            self._describe()
        return self._namespace

    def restore(self, input_ids: Any) -> Any:
        """A DynamicCache with the longest cached prefix, which is empty after a miss.

        The last token is always left out, since the model must run on it to give logits.
        """
        namespace, tokens = self.namespace, _prompt(input_ids)[:-1]
        count = self._cache.lookup(namespace, tokens) // self._block_tokens
        blocks = torch.empty((count, namespace.block_bytes), dtype=torch.uint8)
        count = count and self._cache.get(namespace, tokens, blocks) // self._block_tokens
        past = DynamicCache(config=self._model.config)
        if count:
            states = [
                part.to(sample.device).transpose(0, 1).flatten(1, 2)[None]
                for part, sample in zip(self._parts(blocks[:count]), self._samples, strict=True)
            ]
            for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
                past.update(keys, values, layer)
        _origins[past] = namespace.model
        return past

    def save(self, input_ids: Any, past: Any, *, wait_seconds: float = 1.0) -> int:
        """Stores the whole blocks that both cover. Returns how many tokens are now cached."""
        namespace, tokens, step = self.namespace, _prompt(input_ids), self._block_tokens
        states = _states(past)
        if list(map(_form, states)) != list(map(_form, self._samples)):
            raise ValueError(
                "the cache differs from this model's in batch size, layers, heads or dtype; "
                "run one prompt, without beams, and make the PromptCache under the same autocast"
            )
        end = min(len(tokens), *(state.shape[2] for state in states)) // step * step
        start = self._cache.lookup(namespace, tokens[:end])
        if start == end or _origins.get(past, namespace.model) != namespace.model:
            return start
        blocks = torch.empty(((end - start) // step, namespace.block_bytes), dtype=torch.uint8)
        for part, state in zip(self._parts(blocks), states, strict=True):
            part.copy_(state.detach()[0, :, start:end].unflatten(1, (-1, step)).transpose(0, 1))
        return self._cache.put(
            namespace, tokens[:end], blocks, start=start, wait_seconds=wait_seconds
        )

    def _parts(self, blocks: Any) -> Iterator[Any]:
        """Views of each layer's keys, then values, as (block, head, token, channel)."""
        offset = 0
        for sample in self._samples:
            size_bytes = sample.nbytes * self._block_tokens
            part = blocks[:, offset : offset + size_bytes].view(sample.dtype)
            yield part.unflatten(1, (sample.shape[1], self._block_tokens, sample.shape[3]))
            offset += size_bytes

    def _describe(self) -> None:
        model = self._model
        _require_eval(model)
        _require_supported(model.config)
        # Configurations name heads and widths in many ways; one token shows what is really kept.
        with torch.no_grad():
            token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
            output = model(input_ids=token, use_cache=True)
        # Earlier releases use the second name.
        samples = _states(
            getattr(output, "cache" if "cache" in output else "past_key_values", None)
        )
        if any(sample.ndim != 4 or sample.shape[2] != 1 for sample in samples):
            raise ValueError("the model does not keep one state for each token; it is unsupported")
        configuration = _configuration(model)
        weights = _hash_weights(model) if self._weights_id is None else self._weights_id
        identity = json.dumps([configuration, self._weights_id is None, weights])
        self._namespace = Namespace(
            sha256(identity.encode()).hexdigest(),
            dtype=",".join(dict.fromkeys(str(s.dtype).removeprefix("torch.") for s in samples)),
            layout=f"transformers 1 {json.dumps(list(map(_form, samples)))}",
            block_tokens=self._block_tokens,
            block_bytes=sum(sample.nbytes for sample in samples) * self._block_tokens,
            rank=self._rank,
            salt=self._salt,
        )
        self._samples, self._marks, self._configuration = samples, _marks(model), configuration


def _prompt(input_ids: Any) -> Any:
    tokens = torch.as_tensor(input_ids).cpu()
    if tokens.shape[:-1] not in ((), (1,)) or not tokens.ndim:
        raise ValueError(f"input_ids has shape {tuple(tokens.shape)}; give one prompt at a time")
    return tokens.reshape(-1).numpy()


def _form(state: Any) -> tuple[Any, ...]:
    return str(state.dtype), *state.shape[:2], *state.shape[3:]


def _states(past: Any) -> list[Any]:
    if type(past) is not DynamicCache:
        raise ValueError(
            f"the model's cache is a {type(past).__name__}, which cannot be stored; "
            "use a causal language model with a DynamicCache"
        )
    _require_plain_layers(past)
    if not past.layers or not all(layer.get_seq_length() for layer in past.layers):
        raise ValueError("the cache has an empty layer; run the model on the prompt first")
    return [state for layer in past.layers for state in (layer.keys, layer.values)]


def _require_plain_layers(past: Any) -> None:
    for number, layer in enumerate(past.layers):
        if type(layer) is not DynamicLayer:
            raise ValueError(
                f"layer {number} is a {type(layer).__name__}, which does not keep every token's "
                "keys and values as they are; use a model with full attention in all layers"
            )


def _require_supported(config: Any) -> None:
    if config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise ValueError("the model's states depend on more than a prefix; use a causal decoder")
    _require_plain_layers(DynamicCache(config=config))
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if "dynamic" in (kind := parameters.get("rope_type", "")) or kind == "longrope":
            raise ValueError(
                f"with {kind} RoPE a prefix's keys depend on the whole prompt's length, "
                "so they cannot be shared; use a fixed scaling"
            )


def _require_eval(model: Any) -> None:
    if model.training:
        raise ValueError("the model is in training mode, where dropout acts; call model.eval()")


def _configuration(model: Any) -> str:
    fields = model.config.to_dict()
    fields.pop("_name_or_path", None)  # Copies of one model lie in different places.
    return json.dumps([type(model).__name__, fields], sort_keys=True, default=str)


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    return chain(model.named_parameters(), model.named_buffers())


def _marks(model: Any) -> list[Any]:
    """Changes when a weight is replaced or updated in place, and reads only a few values of each.

    Fused optimizers, collectives and writes through `.data` leave the version as it was.
    """
    marks: list[Any] = []
    samples = defaultdict(list)
    with torch.no_grad():
        for name, tensor in _tensors(model):
            version = 0 if tensor.is_inference() else tensor._version
            marks.append((name, tensor.data_ptr(), tensor.dtype, version))
            if _is_plain(tensor) and tensor.layout == torch.strided and tensor.is_contiguous():
                step = tensor.numel() // _SAMPLED_VALUES | 1  # Odd, so not all in one column.
                samples[tensor.device, tensor.dtype].append(tensor.view(-1)[::step])
        joined = (torch.cat(some).view(torch.uint8).cpu() for some in samples.values())
        return marks + [each.numpy().tobytes() for each in joined]


def _is_plain(tensor: Any) -> bool:
    return not tensor.is_meta and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _hash_weights(model: Any) -> str:
    digest = sha256()
    for name, tensor in _tensors(model):
        if not _is_plain(tensor):
            raise ValueError(f"{name} is offloaded, sharded or quantized; pass weights_id")
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        for piece in tensor.detach().reshape(-1).view(torch.uint8).split(_HASH_BYTES):
            digest.update(piece.cpu().numpy())
    return digest.hexdigest()
