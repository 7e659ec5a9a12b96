"""One process caches a prompt's keys and values, and a second starts from them.

Needs a running cluster and `pip install torch transformers`.
"""

import argparse
import secrets
import subprocess
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import emberfs
from emberfs.workloads.kvcache import KVCache
from emberfs.workloads.kvcache.transformers import PromptCache

MODEL = "distilbert/distilgpt2"
LOG = "".join(
    f"On day {day} the keeper lit the lamp and saw {day % 7} ships. " for day in range(99)
)


def save(model, prompts, input_ids):
    output = model(input_ids, use_cache=True, logits_to_keep=1)
    print(f"The first process cached {prompts.save(input_ids, output.cache)} tokens.")


def restore(model, prompts, input_ids):
    def recompute():
        return model(input_ids, logits_to_keep=1).logits, 0

    def resume():
        past = prompts.restore(input_ids)
        known = past.get_seq_length()
        return model(input_ids[:, known:], cache=past, logits_to_keep=1).logits, known

    expected, _, computed_seconds = best_of_three(recompute)
    logits, known, restored_seconds = best_of_three(resume)
    print(f"The second process restored {known} of {input_ids.shape[1]} tokens.")
    # Matrices of other shapes are summed in another order, so the last bits may differ.
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-3)
    print(f"The logits agree, to within {(logits - expected).abs().max():.1e}.")
    print(
        f"Time to first token: {restored_seconds * 1000:.0f} ms from the cache, "
        f"{computed_seconds * 1000:.0f} ms recomputed."
    )


def best_of_three(first_token):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        logits, known = first_token()
        seconds.append(time.perf_counter() - start)
    return logits, known, min(seconds)


@torch.inference_mode()
def work(step, path, tokens):
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    input_ids = torch.tensor([AutoTokenizer.from_pretrained(MODEL)(LOG, verbose=False).input_ids])
    with emberfs.connect() as fs, KVCache(fs, path, capacity_bytes=1 << 30, timeout=30) as cache:
        step(model, PromptCache(cache, model), input_ids[:, :tokens])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="the prompt's length, up to 1024")
    parser.add_argument("--restore", metavar="PATH", help="be the second process, on this cache")
    options = parser.parse_args()
    if not 1 <= options.tokens <= 1024:
        parser.error("--tokens must be 1 to 1024, which is the model's context")
    if options.restore:
        return work(restore, options.restore, options.tokens)
    path = f"/kv-example-{secrets.token_hex(4)}"
    with emberfs.connect() as fs:
        try:
            work(save, path, options.tokens)
            sys.stdout.flush()
            command = [sys.executable, __file__, "--restore", path, f"--tokens={options.tokens}"]
            return subprocess.run(command).returncode
        finally:
            fs.rmtree(path, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
