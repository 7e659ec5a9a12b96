"""The adapter, on tiny random models and, through the example, on distilgpt2."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from emberfs.workloads.kvcache.transformers import PromptCache

ROOT = Path(__file__).parents[3]
IDS = torch.arange(22)[None] * 7 % 50


def tiny(kind="Llama", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def saved(cache, model, **options):
    prompts = PromptCache(cache, model, block_tokens=4, **options)
    assert prompts.save(IDS, model(IDS).cache) == 20
    return prompts


def restored(cache, model, **options):
    return PromptCache(cache, model, block_tokens=4, **options).restore(IDS).get_seq_length()


def test_a_second_process_restores_distilgpt2_and_gets_the_same_logits(cluster):
    command = [sys.executable, ROOT / "examples/kv_cache.py", "--tokens", "70"]
    env = cluster.env | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "restored 64 of 70 tokens" in done.stdout
    assert "The logits agree" in done.stdout
    assert re.search(r"first token: \d+ ms from the cache, \d+ ms recomputed", done.stdout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_restored_states_and_logits_are_bit_for_bit_those_of_a_local_cache(cache, dtype):
    model = tiny().to(dtype)
    prompts, local = PromptCache(cache, model, block_tokens=4), model(IDS).cache
    assert prompts.save(IDS[:, :9], local) == 8
    assert prompts.save(IDS, local) == 20
    past = prompts.restore(IDS)
    local.crop(-2)
    for ours, theirs in zip(past.layers, local.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
    logits = [model(IDS[:, 20:], cache=each).logits for each in (past, local)]
    assert torch.equal(*logits)
    assert prompts.restore(IDS[0, :20].tolist()).get_seq_length() == 16


def test_the_manuals_generation_gives_the_same_tokens_after_a_miss_and_a_hit(cache):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kvcache.md").read_text(), re.DOTALL)[1]
    model, input_ids = tiny(), torch.arange(40)[None] + 3
    expected = model.generate(input_ids, max_new_tokens=20)
    for _ in range(2):
        names = {"cache": cache, "model": model, "input_ids": input_ids}
        exec(code, names)
        assert torch.equal(names["output"], expected)
    assert names["prompts"].restore(input_ids).get_seq_length() == 32


def test_another_dtype_rank_configuration_or_weight_is_a_miss(cache):
    model = tiny().to(torch.bfloat16)
    prompts = saved(cache, model)
    assert restored(cache, copy.deepcopy(model)) == 20
    assert restored(cache, copy.deepcopy(model).half()) == 0
    assert restored(cache, model, rank=1) == 0
    assert restored(cache, model, salt="another tenant") == 0
    assert restored(cache, tiny(rms_norm_eps=0.1).to(torch.bfloat16)) == 0
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3, 3] += 1
    assert prompts.restore(IDS).get_seq_length() == 0


def test_updates_that_torch_does_not_count_are_a_miss_too(cache):
    prompts = saved(cache, model := tiny())
    model(IDS).logits.sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert prompts.restore(IDS).get_seq_length() == 0
    assert prompts.save(IDS, model(IDS).cache) == 20
    model.model.layers[0].self_attn.k_proj.weight.data += 0.01  # As merging an adapter does.
    assert prompts.restore(IDS).get_seq_length() == 0


def test_states_of_earlier_weights_are_not_stored_for_the_new_ones(cache):
    prompts = PromptCache(cache, model := tiny(), block_tokens=4)
    model(IDS, cache=(past := prompts.restore(IDS)))
    with torch.no_grad():
        model.model.embed_tokens.weight += 1
    assert prompts.save(IDS, past) == restored(cache, model) == 0
    model(IDS, cache=(past := prompts.restore(IDS)))
    assert prompts.save(IDS, past) == 20


def test_a_block_that_goes_after_the_look_up_shortens_the_prefix(cache, fs, path, monkeypatch):
    prompts, get = saved(cache, tiny()), cache.get

    def overtaken(*arguments):
        (third,) = (e.path for e in fs.scandir(f"{path}/kvcache/blocks") if e.name[:2] == "2-")
        fs.remove(third)
        return get(*arguments)

    monkeypatch.setattr(cache, "get", overtaken)
    assert prompts.restore(IDS).get_seq_length() == 8


def test_a_weights_id_stands_for_the_weights_until_they_change(cache):
    prompts = saved(cache, model := tiny(), weights_id="step 100")
    assert restored(cache, model, weights_id="step 100") == 20
    assert restored(cache, model, weights_id="step 200") == 0
    model.load_state_dict(tiny().state_dict())
    with pytest.raises(ValueError, match="new weights_id"):
        prompts.restore(IDS)


def test_what_cannot_be_stored_is_refused(cache):
    model = tiny()
    prompts, pair = PromptCache(cache, model, block_tokens=4), IDS.repeat(2, 1)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    static = transformers.StaticCache(config=model.config, max_cache_len=32)
    for message, call in {
        "SlidingWindowLayer": lambda: PromptCache(cache, tiny("Mistral", sliding_window=8)),
        "dynamic RoPE": lambda: PromptCache(cache, tiny(rope_parameters=rope)),
        "model.eval": lambda: PromptCache(cache, tiny().train()),
        "StaticCache": lambda: prompts.save(IDS, static),
        "empty layer": lambda: prompts.save(IDS, prompts.restore(IDS)),
        "one prompt at a time": lambda: prompts.restore(pair),
        "batch size": lambda: prompts.save(IDS, model(pair).cache),
        "dtype": lambda: prompts.save(IDS, tiny().half()(IDS).cache),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.usage().used_bytes == 0
