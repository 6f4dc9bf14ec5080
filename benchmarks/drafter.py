"""Time a real model with no drafter, with a useless one, and with a simulated good one.

python -m benchmarks.drafter

No DFlash drafter has been trained for a model this small. Ours has random weights, in the released
drafters' proportions, so its cost is real and its drafts are useless. For the good drafter, the
same network runs, and then each guess is replaced by the right token with a given chance.
"""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import save_file

from benchmarks.turns import machine, ratio, seconds_of, take_turns
from benchmarks.workloads import SMOLLM2
from denoised.worker import Engine
from denoised.worker.engine.kv_cache import PagePool
from denoised.worker.strategies.block_drafts import BlockDrafts

_TOPICS = "tides", "volcanoes", "bread", "chess", "glaciers", "bees", "paper", "comets"
_FORMS = "Explain {} to a child.", "Write a short story about {}."
_BLOCK_SIZE, _TARGET_LAYERS_FOR_EACH = 16, 7


def save_random_drafter(target, folder):
    count = target.num_hidden_layers
    layers = max(1, round(count / _TARGET_LAYERS_FOR_EACH))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
    sizes += ("num_attention_heads", "num_key_value_heads", "max_position_embeddings")
    config = hf.Qwen3Config(
        num_hidden_layers=layers, **{key: getattr(target, key) for key in sizes}
    )
    torch.manual_seed(0)
    tensors, hidden = hf.Qwen3Model(config).state_dict(), config.hidden_size
    del tensors["embed_tokens.weight"]
    tensors["fc.weight"] = torch.randn(hidden, layers * hidden) * 0.02
    tensors["hidden_norm.weight"] = torch.ones(hidden)
    save_file(
        {name: each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    own = {"mask_token_id": 5, "target_layer_ids": [n * count // layers for n in range(layers)]}
    values = config.to_dict() | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    values |= {"block_size": _BLOCK_SIZE, "num_target_layers": count}
    (folder / "config.json").write_text(json.dumps(values))


class Side:
    """One engine, which keeps what it has learnt about drafts from round to round."""

    def __init__(self, args, chance=0.0, **options):
        self._engine = Engine(
            args.model, device=args.device, dtype="float32", threads=args.threads, **options
        )
        self._chance, self._random, self.replies = chance, random.Random(0), []

    def run(self, prompts, max_tokens, texts):
        """`texts` maps each prompt to the right tokens, its own included."""
        apply = BlockDrafts.apply

        def improve(strategy, step_input, decisions):
            if step_input.drafts_with:
                text, guesses = (
                    texts[tuple(strategy.tokens[: strategy.origin])],
                    decisions[0].tokens,
                )
                for index, right in enumerate(text[strategy.settled :][: len(guesses)]):
                    if self._random.random() < self._chance:
                        guesses[index] = right
            apply(strategy, step_input, decisions)

        scheduler = self._engine._core.scheduler
        scheduler.pool = PagePool(scheduler.pool.size)  # or the prompts would be cached
        with mock.patch.object(BlockDrafts, "apply", improve if self._chance else apply):
            self.replies = self._engine.generate(
                prompts, temperature=0, max_tokens=max_tokens, min_tokens=max_tokens
            )


def chats(model, count):
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    questions = [form.format(topic) for form in _FORMS for topic in _TOPICS]
    return [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": questions[n % len(questions)]}], add_generation_prompt=True
        )["input_ids"]
        for n in range(count)
    ]


def measure(args, drafter, jobs):
    good = f"{args.chance:.0%} right"
    sides = {
        "no drafter": Side(args),
        "useless": Side(args, drafter=drafter),
        good: Side(args, args.chance, drafter=drafter),
    }
    if args.always_draft:
        sides["useless, --always-draft"] = Side(args, drafter=drafter, always_draft=True)
        sides[f"{good}, --always-draft"] = Side(
            args, args.chance, drafter=drafter, always_draft=True
        )
    prompts, plain = chats(args.model, jobs), sides["no drafter"]
    plain.run(prompts, args.max_tokens, {})
    texts = {tuple(p): p + reply.token_ids for p, reply in zip(prompts, plain.replies, strict=True)}
    turns = {
        name: partial(seconds_of, side.run, prompts, args.max_tokens, texts)
        for name, side in sides.items()
    }
    times = take_turns(turns, 1 + args.rounds)
    print(f"{jobs} at once, {args.max_tokens} tokens each")
    base_first, *base = times["no drafter"]
    for name, (first, *seconds) in times.items():
        replies = sides[name].replies
        tokens, passes = sum(len(r.token_ids) for r in replies), sum(r.nfe for r in replies)
        same = [r.token_ids for r in replies] == [r.token_ids for r in plain.replies]
        print(
            f"  {name}: {tokens / statistics.median(seconds):.1f} tokens/s, {tokens / passes:.1f} "
            f"a pass, speed-up {ratio(base, seconds)}; the same text: {same}; "
            f"the first round, on a new engine, took {first - base_first:+.2f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--jobs", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--chance", type=float, default=0.8, help="of the good drafter's guesses")
    parser.add_argument("--always-draft", action="store_true", help="also time that flag")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(f"{args.model}, float32, {args.device}; {machine()}")
    with tempfile.TemporaryDirectory() as folder:
        save_random_drafter(hf.AutoConfig.from_pretrained(args.model), Path(folder))
        for jobs in args.jobs:
            measure(args, folder, jobs)


if __name__ == "__main__":
    main()
